"""An estimate never costs a row its accuracy."""

import pytest

from npubench.backends.registry import backend_type, parse_options
from npubench.models.data.synthetic import RandomDataset
from npubench.quant.cost.estimate import CostEstimate

from support.costs import chain
from support.graphs import model_of


@pytest.mark.parametrize("name", ["ascend", "noe", "ncnn-arm"])
def test_a_failing_cost_model_leaves_a_finding(name, tmp_path, monkeypatch):
    def fail(*_):
        raise KeyError("tensor")

    monkeypatch.setattr(CostEstimate, "of", fail)
    model, folder = model_of(chain(4, 4, 1), tmp_path), tmp_path / "artifact"
    folder.mkdir()
    backend = backend_type(name)(parse_options(name, {}), threads=1)
    artifact = backend.compile(model, RandomDataset(model.graph.input_specs), folder)
    assert artifact.estimate is None
    assert "KeyError('tensor')" in next(x.message for x in artifact.findings if x.code == "no-estimate")
