"""One fault planted in a deep network: its layer comes first, with its cause."""

import re

import pytest

from npubench.bench.analyze.analyze import analyze

from support import faults

CASES = {
    "channel-ranges": (faults.channel_ranges, "noe", 16),
    "outliers": (faults.outliers, "noe", 16),
    "unlike-ranges": (faults.unlike_ranges, "noe", 16),
    "per-2-channel": (faults.per_2_channel, "noe", 16),
    "coarse-norm": (faults.coarse_norm, "noe", 64),
    "inner-softmax": (faults.inner_softmax, "noe", 16),
    "fp16-overflow": (faults.fp16_overflow, "ascend", 16),
}


def analysed(code, folder, blocks, probes=2, **settings):
    fault, backend, side = CASES[code]
    model, data = faults.planted(fault, folder, list(CASES).index(code), blocks, side)
    options = {backend: settings}
    return analyze(model, input=data, backend=backend, options=options, sweep=False, probes=probes, threads=1)


@pytest.mark.parametrize("code", CASES)
def test_the_planted_layer_ranks_first_with_its_cause(code, tmp_path):
    analysis = analysed(code, tmp_path, blocks=14)
    first = analysis.layers[0]
    assert len(analysis.layers) > 20
    assert (first.name, first.cause.code) == (faults.CULPRIT, code)
    assert first.effect.share > 0.5


@pytest.mark.parametrize("code", ["channel-ranges", "unlike-ranges", "coarse-norm", "inner-softmax"])
def test_the_suggested_setting_removes_the_layers_effect(code, tmp_path):
    before = analysed(code, tmp_path, blocks=2).layers[0]
    key, value = re.search(r"(\w+) = (\w+ & <.*?>)", before.cause.next_step).groups()
    after = next(
        x for x in analysed(code, tmp_path, blocks=2, **{key: value}).layers if x.name == before.name
    )
    assert after.effect.sqnr_db > before.effect.sqnr_db + 10


def test_the_culprit_is_measured_where_layers_must_be_grouped(tmp_path, monkeypatch):
    monkeypatch.setattr("npubench.quant.analysis.sensitivity._WORK", 0)
    monkeypatch.setattr("npubench.quant.analysis.sensitivity._FEWEST_RUNS_OF_A_PROBE", 8)
    first, *others = analysed("channel-ranges", tmp_path, blocks=14).layers
    assert (first.name, first.effect.measured) == (faults.CULPRIT, True)
    assert not all(layer.effect.measured for layer in others)
