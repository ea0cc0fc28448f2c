"""Subpackages and data files are listed by hand in pyproject.toml, so one is easily forgotten."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ["backends", "bench", "models", "quant", "reports"]


def test_the_wheel_holds_the_tree_and_nothing_else(tmp_path):
    tree = tmp_path / "tree"
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
    for name in (*FOLDERS, "src"):
        shutil.copytree(ROOT / name, tree / name, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tree)
    sources = [
        path.relative_to(tree) for name in FOLDERS for path in (tree / name).rglob("*") if path.is_file()
    ]
    sources += [path.name for path in (tree / "src" / "npubench").iterdir() if path.is_file()]

    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=tree, check=True, capture_output=True)

    (wheel,) = tree.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"npubench/{source}" for source in sources}
