"""The number of each class that labels give by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from npubench.errors import InputError
from npubench.findings import name_some
from npubench.models.data.label_table import read_lines
from npubench.models.graph import Array


def listed_names(classes: Path | Array, count: int) -> list[str]:
    """Read the class names: one on each line, in the order of the model's scores."""
    lines = read_lines(classes) if isinstance(classes, Path) else map(str, classes.ravel())
    names = [name for line in lines if (name := line.strip().strip("\"'"))]
    if len(names) != count:
        origin = classes if isinstance(classes, Path) else "The list of classes"
        raise InputError(
            f"{origin} names {len(names)} classes, but the model has {count}. Give one name on each line, "
            "a background class included."
        )
    return names


def numbers_in_list(labels: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """Number the labels that pick one class: by its whole line, or by a word of `n01440764 tench, Tinca`."""
    exact: defaultdict[str, set[int]] = defaultdict(set)
    whole: defaultdict[str, set[int]] = defaultdict(set)
    parts: defaultdict[str, set[int]] = defaultdict(set)
    for number, name in enumerate(names):
        exact[name].add(number)
        whole[_plain(name)].add(number)
        for part in re.split(r"(?<=^n[0-9]{8})\s|[,\t]", name):
            parts[_plain(part)].add(number)
    found = {label: exact[label] or whole[_plain(label)] or parts[_plain(label)] for label in labels}
    return {label: min(numbers) for label, numbers in found.items() if len(numbers) == 1}


def numbers_by_sorting(names: Collection[str], count: int, origin: str) -> dict[str, int]:
    """Number the classes in sorted order, as torchvision's ImageFolder does. That takes every class."""
    if len(names) != count:
        raise InputError(
            f"{origin} names {len(names)} classes ({name_some(sorted(names))}), but the model has {count}, "
            "so their numbers are unknown. List its classes in order, one on each line, in --classes FILE."
        )
    if len(set(map(_plain, names))) < count:
        raise InputError(
            f"{origin} spells one class in two ways. Make them the same, or give --classes FILE."
        )
    return {
        name: number for number, name in enumerate(sorted(names, key=partial(unicodedata.normalize, "NFC")))
    }


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
