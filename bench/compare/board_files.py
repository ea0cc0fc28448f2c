"""Finding which of a board's files hold which output."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from npubench.errors import InputError
from npubench.findings import name_some
from npubench.models.data.arrays import StoredArray, check_numeric, open_arrays
from npubench.models.data.folders import natural_order

#: An array with a header, or a file of bare values or text.
Part = StoredArray | Path

_ARRAYS = (".npy", ".npz")
_SUFFIXES = (*_ARRAYS, ".bin", ".raw", ".txt")
# msame writes STEM_output_I, ais_bench STEM_I, and libnoe's samples outputI.
_NUMBERED = re.compile(r"(?P<sample>.*?)(?P<index>[0-9]+)")
_MSAME = re.compile(r".*_output_[0-9]+")


def find_parts(texts: Sequence[str], outputs: Sequence[str]) -> dict[str, list[Part]]:
    """Each output that the board saved, with its parts in the samples' order."""
    if not texts:
        raise InputError("Give --outputs: what the board gave.")
    named = {}
    for text in texts:
        name, equals, path = text.partition("=")
        if equals and not Path(text).exists():
            if name.strip() not in outputs or name.strip() in named:
                raise InputError(f"--outputs {text}: name each output once, from {', '.join(outputs)}.")
            named[name.strip()] = path.strip()
    if len(named) not in (0, len(texts)):
        raise InputError("Give every --outputs as NAME=PATH, or none of them.")
    if not named and len(texts) == 1:
        return _bind(_files(texts[0]), outputs)
    if not named and len(texts) != len(outputs):
        raise InputError(
            f"--outputs is given {len(texts)} times, but the model's outputs are {', '.join(outputs)}. "
            "Use NAME=PATH."
        )
    paths = named or dict(zip(outputs, texts, strict=True))
    return {name: _bind(_files(paths[name]), [name])[name] for name in outputs if name in paths}


def _files(text: str) -> list[Path]:
    path = Path(text).expanduser()
    try:
        if not path.is_dir():
            path.open("rb").close()
            return [path]
        entries = sorted(path.iterdir(), key=lambda entry: natural_order(entry.name))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    entries = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    if files := [entry for entry in entries if entry.suffix.lower() in _SUFFIXES and entry.is_file()]:
        if len(kinds := {file.suffix.lower() for file in files}) > 1:
            raise InputError(f"{path} mixes {' and '.join(sorted(kinds))} files. Keep one kind in it.")
        return files
    # msame and ais_bench make a folder for each run.
    runs = [entry for entry in entries if entry.is_dir() and not entry.is_symlink()]
    if len(runs) > 1:
        raise InputError(f"{path} holds several runs: {name_some([x.name for x in runs])}. Give one of them.")
    if not runs:
        raise InputError(f"{path} has no {', '.join(_SUFFIXES)} file.")
    return _files(str(runs[0]))


def _bind(files: list[Path], outputs: Sequence[str]) -> dict[str, list[Part]]:
    opened = {file: open_arrays(file) for file in files if file.suffix.lower() in _ARRAYS}
    found: defaultdict[str, list[Part]] = defaultdict(list)
    loose = []
    for file in files:
        if file in opened and "" not in opened[file]:
            for name, array in _by_key(opened[file], outputs, file).items():
                found[name].append(array)
        else:
            loose.append(file)
    for file, name in zip(loose, _owners(loose, outputs), strict=True):
        found[name].append(opened[file][""] if file in opened else file)
    for part in (part for parts in found.values() for part in parts if isinstance(part, StoredArray)):
        check_numeric(part)
    return {name: found[name] for name in outputs if name in found}


def _by_key(arrays: dict[str, StoredArray], outputs: Sequence[str], file: Path) -> dict[str, StoredArray]:
    known = {key: array for key, array in arrays.items() if key in outputs}
    if not known and len(arrays) == len(outputs):
        return dict(zip(outputs, arrays.values(), strict=True))
    if not known or len(known) < min(len(arrays), len(outputs)):
        raise InputError(
            f"{file} holds {', '.join(arrays)}, but the model's outputs are {', '.join(outputs)}."
        )
    return known


def _owners(files: list[Path], outputs: Sequence[str]) -> list[str]:
    stems = [file.stem for file in files]
    if all(stem in outputs for stem in stems):
        return stems
    if len(outputs) == 1 and not all(map(_MSAME.fullmatch, stems)):
        return [outputs[0]] * len(files)
    matches = [_NUMBERED.fullmatch(stem) for stem in stems]
    indices = [int(match["index"]) for match in matches if match]
    if len(indices) == len(files) and set(indices) == set(range(len(outputs))):
        return [outputs[index] for index in indices]
    if len(outputs) == 1 and len({match["sample"] for match in matches if match}) in (1, len(files)):
        return [outputs[0]] * len(files)
    raise InputError(
        f"Cannot tell which of the outputs {', '.join(outputs)} each of {name_some([x.name for x in files])} "
        f"holds. End the names in the output's number, from 0 to {len(outputs) - 1}, or give --outputs "
        "NAME=PATH."
    )
