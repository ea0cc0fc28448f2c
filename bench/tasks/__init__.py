"""What a model's outputs mean. The tasks are listed here, and none is imported until it is needed."""

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from npubench.bench.tasks.base import Task
    from npubench.reports.schemas.metrics import MetricSpec


class TaskOption(NamedTuple):
    """A field of a task's settings that is also an option and a keyword. `numbers` splits it at commas."""

    name: str
    metavar: str
    help: str
    numbers: bool = False


_RANGE = TaskOption("value_range", "LOW,HIGH", "An output image's range (default 0,1).", numbers=True)
_FOREGROUND = TaskOption("foreground", "NAME", "The output that a matte is composited with.")

#: Each task's class and options. The options stand here so that `--help` imports no task.
TASKS: dict[str, tuple[str, list[TaskOption]]] = {
    "classification": ("npubench.bench.tasks.classification:Classification", []),
    "picture": ("npubench.bench.tasks.image:ImageToImage", [_RANGE]),
    "matting": ("npubench.bench.tasks.matting:Matting", [_FOREGROUND, _RANGE]),
}


def task_type(kind: str) -> "type[Task[Any]]":
    """The class that is registered under a name."""
    found: type[Task[Any]] = resolve_name(TASKS[kind][0])
    return found


def task_options() -> dict[str, TaskOption]:
    """Every task's options, by name."""
    return {option.name: option for _, options in TASKS.values() for option in options}


def task_metrics() -> "Iterator[MetricSpec]":
    """The metrics of every task, which a policy may bound."""
    for kind in TASKS:
        yield from task_type(kind).metrics
