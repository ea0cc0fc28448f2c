import re
from pathlib import Path

import pytest

from npubench.errors import InputError
from npubench.reports.gate.limits import BY_KEY
from npubench.reports.gate.policy import load_policy

MANUAL = (Path(__file__).parents[3] / "docs" / "gates.md").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("min_cosin = 0.9", "Did you mean min_cosine?"),
        ("[[rules]]\nmin_cosine = 0.9", "Did you mean rule?"),
        ("[rule]\nmin_cosine = 0.9", "double brackets"),
        ("min_cosine = nan", "from -1 to 1"),
        ("max_mse = inf", "0 or more"),
        ("max_sqnr_drop_db = -1", "from 0 to 200"),
        ("min_top1 = 90", "from 0 to 1"),
        ("min_cosine = true", "a number"),
        ('max_mse_increase_percent = "10%"', "without quotes"),
        ("min_cosine = 0,99", "line 1"),
        ('min_verdict = "good"', "one of broken"),
        ('backend = ["noe"]\nmin_cosine = 0.9', "one name"),
        ('[[rule]]\nbackend = "noe"', "either a limit or skip"),
        ("skip = true\nmin_cosine = 0.9", "either a limit or skip"),
        ('output = "y"\nmax_estimate_ms = 3', "whole run"),
        ("# nothing yet", "sets no limit"),
    ],
)
def test_a_policy_that_could_disarm_the_gate_is_refused(text, cause, tmp_path):
    (tmp_path / "gate.toml").write_text(text)
    with pytest.raises(InputError, match=re.escape(cause)):
        load_policy(tmp_path / "gate.toml")


def test_a_policy_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "gate.toml").write_text(
        '[[rule]]\noutput = "分数"\nmax_mse = 1e-3\n', "utf-8-sig", newline="\r\n"
    )
    (rule,) = load_policy(tmp_path / "gate.toml").rules
    assert (rule.selectors, rule.limits) == ({"output": "分数"}, {"max_mse": 0.001})


def test_the_manual_lists_every_key_and_its_example_loads(tmp_path):
    assert [key for key in BY_KEY if f"`{key}`" not in MANUAL] == []
    (tmp_path / "gate.toml").write_text(re.search(r"```toml\n(.*?)```", MANUAL, re.S)[1])
    assert len(load_policy(tmp_path / "gate.toml").rules) == 4
