"""Running a script to its very end inside this process."""

import atexit
import gc
import runpy
import sys
import sysconfig
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path


def run_script(script: str, args: Sequence[str]) -> int:
    """Run a user's script, and give its exit code.

    As `python SCRIPT ARGS` would, with the same exit code. Programs release resources as Python shuts down,
    so that is done here too.
    """
    path = str(Path(script).absolute())
    sys.argv = [script, *args]
    sys.path.insert(0, str(Path(script).resolve().parent))
    imported = set(sys.modules)
    code = 0
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except Exception as error:  # noqa: BLE001 - the program's own failure, shown as Python would show it
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        code, frames = 1, None
    _shut_down(set(sys.modules) - imported)
    return code


def _shut_down(new_modules: set[str]) -> None:
    # Python has no public call for either step. The first also ends idle thread pools.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    for name in new_modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if file and not file.startswith(libraries) and not sys.modules[name].__name__.startswith("npubench"):
            del sys.modules[name]
    gc.collect()
