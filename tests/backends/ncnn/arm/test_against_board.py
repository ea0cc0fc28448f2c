"""`ncnn-arm` against what ncnn's real Arm build gave.

scripts/arm/check.py BOARD --seeds 0 114 --steps 1 --save tests/backends/ncnn/arm/board_outputs.npz
"""

from pathlib import Path

import numpy as np
import pytest
from comparing import Agreement, run_in_float32, simulate
from seeded_graphs import KINDS, seeded_graph

from npubench.backends.ncnn.options import NcnnArmOptions
from npubench.quant.targets.ncnn_arm import rules

BOARD = dict(np.load(Path(__file__).with_name("board_outputs.npz")))
SEEDS = range(len(BOARD))


def agreement(seed, folder, **options):
    net, board = seeded_graph(seed, most_steps=1), BOARD[f"seed {seed}"]
    samples = net.save(folder)
    sides = run_in_float32(folder, samples), simulate(folder, samples, NcnnArmOptions(**options))
    exact, ours = (np.ravel([each[net.blob] for each in side])[: board.size] for side in sides)
    return Agreement.of(exact, board, ours)


@pytest.mark.parametrize("seed", SEEDS, ids=[f"{list(KINDS)[seed % len(KINDS)]} {seed}" for seed in SEEDS])
def test_a_layer_loses_what_it_does_on_the_board(seed, tmp_path):
    assert agreement(seed, tmp_path).holds


@pytest.mark.parametrize("kind", ["convolution", "deconvolution", "convolution 1d", "gemm", "batch norm"])
def test_sums_in_the_board_s_order_give_its_bits(kind, tmp_path):
    assert agreement(list(KINDS).index(kind), tmp_path).equal > 0.95


def test_rounding_only_the_outputs_would_not_pass(tmp_path):
    assert agreement(list(KINDS).index("gemm"), tmp_path, fp16_arithmetic=False).gap_db > 6


def test_the_seeded_graphs_hold_every_layer_that_works_in_fp16():
    assert {layer.type for seed in range(600) for layer in seeded_graph(seed).layers} >= rules.ARMV8_2
