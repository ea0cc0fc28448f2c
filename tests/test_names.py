"""The source's public definitions can be told apart, and say what they are."""

import ast
from collections import defaultdict

from support.manual import ROOT

FOLDERS = ("backends", "bench", "models", "quant", "reports")
FILES = [*(ROOT / "src/npubench").glob("*.py"), *(x for name in FOLDERS for x in (ROOT / name).rglob("*.py"))]
MODULES = {str(path.relative_to(ROOT)): ast.parse(path.read_bytes()) for path in FILES}


def public(kinds):
    return [
        (path, node)
        for path, module in MODULES.items()
        for node in module.body
        if isinstance(node, kinds) and not node.name.startswith("_")
    ]


def test_no_two_public_types_share_a_name():
    homes = defaultdict(list)
    for path, node in public(ast.ClassDef):
        homes[node.name].append(path)
    assert "Result" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_every_public_module_class_and_function_has_a_docstring():
    definitions = [*MODULES.items(), *public((ast.ClassDef, ast.FunctionDef))]
    bare = [
        f"{path} {getattr(node, 'name', '')}" for path, node in definitions if not ast.get_docstring(node)
    ]
    assert bare == []
