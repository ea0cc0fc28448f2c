import numpy as np
import pytest

from npubench.models.builder import GraphBuilder
from npubench.models.serde import infer_specs
from npubench.quant.analysis import layerwise
from npubench.quant.analysis.fused_layers import fused_layer, input_layers

LENGTH = 9


def two_counters():
    """Two chains of +1 in turns, and the sum of the first one's middle and end."""
    builder, tensors = GraphBuilder(), {"a": [], "b": []}
    for name, chain in tensors.items():
        chain.append(builder.input(name, (1, 2)))
    for index in range(LENGTH):
        for name, chain in tensors.items():
            chain.append(builder.add("Add", chain[-1], np.float32(1), output=f"{name}{index}"))
    builder.add("Add", "a3", tensors["a"][-1], output="sum")
    graph = infer_specs(builder.finish(["sum", tensors["b"][-1]]))
    return graph, [*input_layers(graph), *(fused_layer(graph, x.name, [x], x.outputs) for x in graph.nodes)]


@pytest.mark.parametrize("stretch", [1, 7e6, 1.1e7, 1e9])
@pytest.mark.parametrize(
    ("edited", "changes"),
    [
        (["a"], {"sum": 200}),
        (["a3"], {"sum": 200}),
        (["a4"], {"sum": 100}),
        (["b0"], {"b8": 100}),
        (["a1", "a7", "b8"], {"sum": 300, "b8": 100}),
    ],
)
def test_a_rerun_gives_just_the_outputs_that_an_edit_reaches(monkeypatch, stretch, edited, changes):
    monkeypatch.setattr(layerwise, "_WORK_OF_A_STRETCH", stretch)
    graph, sites = two_counters()
    model = layerwise.Layerwise(graph, sites, threads=1)
    clean = model.run(dict.fromkeys("ab", np.zeros((1, 2), np.float32)))
    assert (clean["sum"][0, 0], clean["b8"][0, 0]) == (4 + LENGTH, LENGTH)
    indices = [index for index, site in enumerate(sites) if site.tensor in edited]
    edits = dict.fromkeys(indices, lambda tensors: {name: x + 100 for name, x in tensors.items()})
    assert {name: (x - clean[name])[0, 0] for name, x in model.rerun(clean, edits).items()} == changes
