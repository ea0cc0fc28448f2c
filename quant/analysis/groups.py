"""Choosing which layers to measure together, so that the work grows with the depth and not its square."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, log

Group = tuple[int, ...]

_PARTS = 8


def search(
    layers: Sequence[int], allowed: int, measure: Callable[[list[Group]], Mapping[Group, float]]
) -> dict[Group, float]:
    """The loss of each of some groups that hold every layer once, from about `allowed` measurements.

    Where that is too few for one each, runs of neighbours are measured together, and the worst runs are split
    until the worst of all is a single layer.
    """
    if len(layers) <= allowed:
        return dict(measure([(layer,) for layer in layers]))
    losses = dict(measure(_split(tuple(layers), allowed // 2)))
    rounds = ceil(log(max(map(len, losses)), _PARTS))
    for_each_round = allowed / 2 / rounds
    # Later rounds only make sure that the first place is measured.
    for round_ in range(2 * rounds + 1):
        ranked = sorted(losses, key=lambda group: -losses[group])
        if round_ >= rounds and len(ranked[0]) == 1:
            break
        parts: list[Group] = []
        for group in ranked:
            if len(group) > 1 and len(parts) < for_each_round:
                parts += _split(group, _PARTS)
                del losses[group]
        losses |= measure(parts)
    return losses


def _split(group: Group, parts: int) -> list[Group]:
    length = ceil(len(group) / parts)
    return [group[start : start + length] for start in range(0, len(group), length)]
