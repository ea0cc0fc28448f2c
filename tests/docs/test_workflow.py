import os
import shutil
import subprocess

import pytest

from support.manual import blocks


def test_the_documented_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        assert not os.environ.get("NPUBENCH_REQUIRE_ACTIONLINT"), "actionlint is not on the PATH"
        pytest.skip("needs actionlint")
    workflow = dict(blocks("docs/gates.md"))["yaml"]
    done = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
