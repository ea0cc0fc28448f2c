"""How far `ncnn-arm` is from ncnn's real Arm build, on one model."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from npubench.backends.base import Artifact
from npubench.backends.ncnn.arm_backend import NcnnArmBackend
from npubench.backends.ncnn.binding import Binding
from npubench.backends.ncnn.options import NcnnArmOptions
from npubench.backends.ncnn.session import Engine, NcnnSession
from npubench.models.graph import Array, Tensors
from npubench.quant.metrics.outputs import distance

LIMIT_DB = 3.0
# Above this, nothing was rounded to fp16, and float32's own noise is all that differs.
_EXACT_DB = 100.0
# A sum that ends at the edge of fp16's range may fall on either side.
_BORDERLINE_SHARE = 0.01


@dataclass(frozen=True)
class Agreement:
    """One output's SQNR against float on the board and in the simulation, over the values finite in both.

    The shares are of all values: those that are `equal`, `non_finite` on the board, and finite in only one.
    """

    board_db: float
    simulated_db: float
    equal: float
    non_finite: float
    finite_in_one: float

    @classmethod
    def of(cls, exact: Array, board: Array, simulated: Array) -> "Agreement":
        exact, board, simulated = (np.asarray(each, np.float32).ravel() for each in (exact, board, simulated))
        finite = np.isfinite([exact, board, simulated])
        usable = finite.all(axis=0)
        figures = (
            min(distance(exact[usable], each[usable]).sqnr_db, _EXACT_DB) if usable.any() else _EXACT_DB
            for each in (board, simulated)
        )
        is_equal = (board == simulated) | (np.isnan(board) & np.isnan(simulated))
        return cls(*figures, is_equal.mean(), 1 - finite[1].mean(), (finite[1] != finite[2]).mean())

    @property
    def gap_db(self) -> float:
        return abs(self.simulated_db - self.board_db)

    @property
    def holds(self) -> bool:
        return self.gap_db <= LIMIT_DB and self.finite_in_one <= _BORDERLINE_SHARE


def simulate(folder: Path, samples: Sequence[Tensors], options: NcnnArmOptions) -> list[Tensors]:
    with closing(NcnnArmBackend(options, threads=1).load(Artifact(folder, ()))) as session:
        return list(map(session.run, samples))


def run_in_float32(folder: Path, samples: Sequence[Tensors]) -> list[Tensors]:
    with closing(NcnnSession(folder, Binding.load(folder), Engine.exact(1))) as session:
        return list(map(session.run, samples))
