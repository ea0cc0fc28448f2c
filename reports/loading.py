"""Reading saved records back."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from npubench.errors import InputError
from npubench.reports.figures import one_line
from npubench.reports.result import Document, Result

D = TypeVar("D", bound=Document)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not whole JSON ({error}). Give a file that bench wrote.") from None
    return content if isinstance(content, dict) else {}


def parse(model: type[D], content: dict[str, Any], path: Path) -> D:
    version, known = content.get("schema_version"), model.model_fields["schema_version"].default
    if isinstance(version, int) and version > known:
        raise InputError(
            f"{path} has schema version {version}, and this npubench reads version {known}. A newer "
            "npubench wrote it: upgrade npubench to read it."
        )
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = one_line(".".join(map(str, problem["loc"])))
        raise InputError(
            f"{path} is not a valid {model.__name__.lower()} file: {place}: {problem['msg']}. Give a file "
            "that this version of bench wrote."
        ) from None


def parse_result(content: dict[str, Any], path: Path) -> Result:
    result = parse(Result, content, path)
    result.folder = path.parent
    names = {workload.name for workload in result.workloads}
    for (workload, label), times in Counter((run.workload, run.label) for run in result.runs).items():
        if times > 1:
            raise InputError(f"{path} has {times} runs of {workload!r} on {label!r}. Keep one.")
        if workload not in names:
            raise InputError(f"{path} has a run of {workload!r}, which is not among its workloads.")
    return result


def result_file(path: str | Path) -> Path:
    if path == "":
        # As an unset shell variable gives. It would mean the current folder, perhaps the result itself.
        raise InputError("The name of a result is empty. Give a result.json or its folder.")
    path = Path(path).expanduser()
    return path / "result.json" if path.is_dir() else path


def load_result(path: str | Path) -> Result:
    """`path` is a result file, or the folder that holds `result.json`."""
    file = result_file(path)
    return parse_result(read_json(file), file)


def load_history(folder: Path) -> list[Result]:
    """Every result in or under the folder, oldest first."""
    contents = ((path, read_json(path)) for path in sorted(folder.rglob("[!.]*.json")) if path.is_file())
    results = [parse_result(it, path) for path, it in contents if it.keys() >= {"schema_version", "runs"}]
    if not results:
        raise InputError(f"There is no result in or under {folder}. `bench run --out DIR` writes one.")
    return sorted(results, key=lambda result: result.created.timestamp())
