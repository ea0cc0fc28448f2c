"""How far a candidate's outputs are from the original float model's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, isfinite

import numpy as np

from npubench.models.data.dataset import Sample
from npubench.models.graph import Tensors
from npubench.quant.metrics.outputs import Distance, decibels, distance, is_score_vector

Run = Callable[[Tensors], Tensors]

#: Beyond this ratio, a larger error is more than the chance of which way the roundings fall.
CLEARLY_WORSE = 1.1


@dataclass(frozen=True)
class Score:
    """`agreements` has the share of samples with the float model's top class, for outputs of class scores."""

    distances: dict[str, Distance]
    agreements: dict[str, float]

    def relative_to(self, other: "Score") -> float:
        """The outputs' mean ratio of squared errors, so that each counts alike whatever its units."""
        ratios = [
            (own.mse + 1e-30) / (other.distances[name].mse + 1e-30) for name, own in self.distances.items()
        ]
        ratio = sum(ratios) / len(ratios)
        return ratio if isfinite(ratio) else inf

    def worse_than(self, other: "Score") -> list[str]:
        """The outputs whose error is clearly larger, or that have NaN or infinity only here."""
        return [
            name
            for name, theirs in other.distances.items()
            if isfinite(theirs.mse) and not self.distances[name].mse <= CLEARLY_WORSE * theirs.mse
        ]

    @property
    def sqnr_db(self) -> float:
        """Of the outputs' mean ratio of noise to signal."""
        shares = [own.noise / own.signal for own in self.distances.values() if own.signal]
        return decibels(len(shares), sum(shares))


@dataclass(frozen=True)
class Goal:
    """What every output must reach. Agreement is a share, and concerns only outputs of class scores."""

    min_cosine: float | None = None
    max_mse: float | None = None
    min_agreement: float | None = None

    def __bool__(self) -> bool:
        return any(limit is not None for limit in vars(self).values())

    def __str__(self) -> str:
        wording = ("cosine at least {:g}", "MSE at most {:g}", "top-1 agreement at least {:.4g}")
        stated = zip(wording, vars(self).values(), strict=True)
        return " and ".join(text.format(limit) for text, limit in stated if limit is not None)

    def excess(self, score: Score) -> float:
        """How many times too large the error is. The goal holds at 1 or less."""
        pairs = []
        if self.min_cosine is not None:
            pairs += [(1 - own.cosine, 1 - self.min_cosine) for own in score.distances.values()]
        if self.max_mse is not None:
            pairs += [(own.mse, self.max_mse) for own in score.distances.values()]
        if self.min_agreement is not None:
            # The 0.01 keeps the ratio finite where no sample may disagree.
            pairs += [(1.01 - share, 1.01 - self.min_agreement) for share in score.agreements.values()]
        ratios = [(found + 1e-30) / (allowed + 1e-30) for found, allowed in pairs]
        return max(ratios, default=0) if all(map(isfinite, ratios)) else inf


def outputs_of(run: Run, samples: Iterable[Sample], state: Mapping[str, str]) -> Iterator[Tensors]:
    """Each sample's outputs, with the model's own state fed back."""
    carried: Tensors = {}
    for sample in samples:
        outputs = run(sample.feeds | sample.carried(carried))
        carried = {name: outputs[output] for name, output in state.items()}
        yield outputs


def score(wanted: Iterable[Tensors], found: Iterable[Tensors], names: Sequence[str]) -> Score:
    distances, hits = dict.fromkeys(names, Distance()), dict[str, list[bool]]()
    for reference, outputs in zip(wanted, found, strict=True):
        for name in names:
            distances[name] += distance(reference[name], outputs[name])
            if is_score_vector(reference[name].shape) and reference[name].dtype.kind == "f":
                same = reference[name].argmax() == outputs[name].argmax() and np.isfinite(outputs[name]).all()
                hits.setdefault(name, []).append(bool(same))
    return Score(distances, {name: sum(each) / len(each) for name, each in hits.items()})
