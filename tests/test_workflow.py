import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest


def test_the_documented_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        assert not os.environ.get("NPUBENCH_REQUIRE_ACTIONLINT"), "actionlint is not on the PATH"
        pytest.skip("needs actionlint")
    manual = (Path(__file__).parents[1] / "docs" / "gates.md").read_text()
    workflow = re.search(r"```yaml\n(.*?)```", manual, re.S)[1]
    done = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
