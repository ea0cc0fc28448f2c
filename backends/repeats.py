"""How a setting that is given more than once becomes one value."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Merged:
    """Marks a field of `Options` whose repeats add up, as in `Annotated[str, Merged(join)]`.

    `join` takes the earlier and the later text, and raises `ValueError` with the reason if they conflict.
    """

    join: Callable[[str, str], str]


def merged_list(separator: str, assign: str | None = None) -> Merged:
    """The mark of a setting whose repeats join into one list.

    For a list of names, or of `NAME<assign>VALUE`, where one name cannot have two values.
    """
    return Merged(partial(_join_lists, separator, assign))


def _join_lists(separator: str, assign: str | None, earlier: str, later: str) -> str:
    items: dict[str, str] = {}
    for item in filter(None, map(str.strip, f"{earlier}{separator}{later}".split(separator))):
        name = item.rpartition(assign)[0].strip() if assign else item
        if items.setdefault(name, item).split() != item.split():
            raise ValueError(f"{items[name]} conflicts with {item}")
    return separator.join(items.values())
