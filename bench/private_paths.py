"""Taking this machine's folders out of text that gets committed or posted."""

import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import npubench
from npubench.files import cache_root
from npubench.reports.result import Run


def hide_paths(runs: Iterable[Run], folders: Iterable[Path] = ()) -> None:
    """Take this machine's folders out of each row's message and log.

    `folders` hold the user's files, which keep only their names.
    """
    failed = [run for run in runs if run.message or run.log]
    if not failed:
        return
    names = _names_of_folders(folders)
    # The longest goes first, and none matches within a tensor's name such as /stem/root/Conv.
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.~>-])({choices})(/|(?![\w-]|\.\w))")

    def hidden(found: re.Match[str]) -> str:
        return names[found[1]] + found[2] if names[found[1]] else "" if found[2] else "."

    for run in failed:
        run.message, run.log = (text and pattern.sub(hidden, text) for text in (run.message, run.log))


def _names_of_folders(folders: Iterable[Path]) -> dict[str, str]:
    working = Path.cwd()
    # An editable install keeps the five folders beside src/.
    code = (
        *sys.path,
        sys.prefix,
        sys.base_prefix,
        *npubench.__path__,
        str(Path(__file__).resolve().parents[1]),
    )
    names = {
        **{x.absolute(): "<data>" for x in folders if not x.absolute().is_relative_to(working)},
        **{Path(x): "<python>" for x in code if Path(x).is_absolute()},
        Path(tempfile.gettempdir()): "<tmp>",
        cache_root(): "<cache>",
        Path.home(): "~",
        working: "",
    }
    return {str(x): name for folder, name in names.items() for x in (folder, folder.resolve()) if x.name}
