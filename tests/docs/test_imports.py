"""The manual imports only what is public, and what a released manual imported still works."""

import re
from pkgutil import resolve_name

import pytest

import npubench

from support.manual import PAGES, ROOT, blocks

# All that the manual of 0.2.0 shows.
RELEASED = [
    "npubench:ab",
    "npubench:run",
    "npubench.backends.base:Artifact",
    "npubench.backends.base:Backend",
    "npubench.backends.base:Options",
    "npubench.backends.base:Session",
    "npubench.bench.harness.lane:Lane",
    "npubench.bench.workers.host:Host",
    "npubench.bench.workers.worker:Worker",
    "npubench.bench.workload:prepare",
    "npubench.bench.workload:resolve_workload",
    "npubench.errors:InputError",
    "npubench.errors:UnsupportedError",
    "npubench.models.loading:load_model",
    "npubench.models.serde:to_proto",
    "npubench.quant.targets.ascend.execution:Simulation",
    "npubench.quant.targets.ascend.precision:Precision",
    "npubench.reports.gate.judge:gate",
    "npubench.reports.html:write_report",
    "npubench.reports.loading:load_result",
    "npubench.reports.result:Result",
]


def public_modules():
    """Those in the first column of a table of docs/api.md."""
    return re.findall(r"^\| `(npubench\.[\w.]+)` \|", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)


def imports(text):
    for module, names in re.findall(r"from (npubench[\w.]*) import (\([^)]*|.*)", text):
        yield from (f"{module}:{name}" for name in re.findall(r"\w+", re.sub(r" as \w+|#.*", "", names)))
    yield from (f"{module}:" for module in re.findall(r"^ *import (npubench\.[\w.]+)", text, re.MULTILINE))
    yield from (f"npubench:{name}" for name in re.findall(r"(?<!from )(?<!import )\bnpubench\.(\w+)", text))


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_import_path_works(path):
    assert callable(resolve_name(path))


def test_the_manual_imports_only_public_or_released_names():
    allowed = {*RELEASED, *(f"npubench:{name}" for name in npubench.__all__)}
    used = {
        (page, path)
        for page in PAGES
        for kind, text in blocks(page)
        if kind == "python"
        for path in imports(text)
    }
    assert ("docs/api.md", "npubench:quantize") in used
    modules = public_modules()
    assert [
        it for it in sorted(used) if it[1] not in allowed and it[1].partition(":")[0] not in modules
    ] == []


@pytest.mark.parametrize("module", public_modules())
def test_a_public_module_imports(module):
    assert resolve_name(module).__doc__
