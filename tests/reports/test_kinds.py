"""A saved file's kind is told by its content, whatever its name."""

import json
from pathlib import Path

import pytest

import npubench
from npubench.reports.rendering import open_saved

RELEASED = Path(__file__).parents[1] / "released/0.2.0"


@pytest.mark.parametrize("name", ["result.json", "analysis.json", "tuned/tune.json"])
def test_a_renamed_record_opens_as_its_kind_and_a_damaged_one_names_it(name, tmp_path):
    content, file = json.loads((RELEASED / name).read_text()), tmp_path / "renamed.json"
    file.write_text(json.dumps(content))
    record = open_saved(file).content
    assert (record.FILE, record.folder) == (Path(name).name, tmp_path)

    del content["created"]
    file.write_text(json.dumps(content))
    with pytest.raises(
        npubench.errors.InputError, match=f"valid {type(record).__name__.lower()} file: created"
    ):
        npubench.report(file)
