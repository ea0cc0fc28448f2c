"""A candidate for the tuned model, and what the vendor's toolchain makes of it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from npubench.models.data.dataset import Dataset, Sample
from npubench.models.graph import Tensors
from npubench.quant.calibration.observers import ObserverSettings, gather_statistics
from npubench.quant.calibration.statistics import Detail, Statistics
from npubench.quant.targets.noe.network import LayerGraph, parse
from npubench.quant.targets.noe.plan import QuantPlan, make_plan
from npubench.quant.targets.noe.ranges import choose_ranges, tensor_settings
from npubench.quant.targets.noe.settings import RECOMMENDED, Settings
from npubench.quant.tuning.clipping import Clip
from npubench.quant.tuning.editing import owner_of

_BASE = RECOMMENDED | {
    "calibration_strategy_for_activation": "extrema",
    "calibration_strategy_for_weight": "extrema",
    "activation_bits": "8",
    "weight_bits": "8",
    "bias_bits": "32",
}
_DEFAULTS = {"lut_items_in_bits": "8", "trigger_float_op": "disable"}
_FINE_WEIGHTS = {"weight_bits": "12", "multiplier_bits": "12", "unify_shifts_for_aiff": "False"}
_PRECISIONS = {
    "int16": {"activation_bits": "16", "weight_bits": "16", "bias_bits": "48", "lut_items_in_bits": "10"},
    **{kind: {"trigger_float_op": f"{kind}_preferred"} for kind in ("float16", "bfloat16", "float32")},
}


@dataclass(frozen=True)
class Design:
    """`clips` and `precisions` are keyed by a layer's first output, which keeps its name through all edits.
    Other layers are int8, and cover their extremes. The inputs share one precision."""

    network: LayerGraph
    clips: Mapping[str, Clip] = field(default_factory=dict)
    precisions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Build:
    """`plan` holds the graph and settings to write out. `names` maps its nodes to the user's."""

    design: Design
    plan: QuantPlan
    names: dict[str, str]


class HeldSamples(Dataset):
    """Samples that are already in memory."""

    origin = "calibration samples"

    def __init__(self, samples: Sequence[Tensors]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Sample]:
        return map(Sample, self._samples)

    def digest(self) -> str:
        return str(hash(tuple(value.tobytes() for feeds in self._samples for value in feeds.values())))


def observe_design(
    network: LayerGraph, samples: Sequence[Tensors], with_moments: set[str], threads: int
) -> dict[str, Statistics]:
    """What the vendor's calibration will see."""
    settings = Settings()
    watches = {
        name: ObserverSettings(
            Detail.MOMENTS if name in with_moments else Detail.EXTREMES, own.running_statistic_momentum
        )
        for name, own in tensor_settings(network, settings).items()
    }
    return gather_statistics(network.graph, watches, HeldSamples(samples), 1, threads)


def build(design: Design, statistics: dict[str, Statistics], fine_weights: bool = False) -> Build:
    """Every node of a layer gets the same numbered prefix, since the vendor names a layer after any of them.

    `fine_weights` is for comparing designs by their activations' error alone.
    """
    network, digits = design.network, len(str(len(design.network.layers)))
    overrides: defaultdict[str, str] = defaultdict(str)
    nodes, names = [], {}
    for number, layer in enumerate(network.layers):
        prefix, output = f"L{number:0{digits}}_", layer.outputs[0]
        for part, node in enumerate(layer.source):
            owner = owner_of(node.name)
            name = f"{prefix}{part}_" + re.sub(r"\W+", "_", owner, flags=re.ASCII).strip("_")[-48:]
            nodes.append(replace(node, name=name))
            names[name] = owner
        chosen = dict(_PRECISIONS.get(design.precisions.get(output, ""), {}))
        if output in design.clips and not chosen:
            chosen = design.clips[output].settings(statistics[output])
        elif output in design.clips:
            chosen |= design.clips[output].raised(statistics[output])
        for key, value in chosen.items():
            overrides[key] += f" <{{{prefix}}}:{value}>"
    for precision in {design.precisions.get(name, "") for name in network.graph.inputs}:
        for key, value in _PRECISIONS.get(precision, {}).items():
            overrides[key] += f" <[Input]:{value}>"
    base = _BASE | _FINE_WEIGHTS if fine_weights else _BASE
    text = base | {key: f"{(_DEFAULTS | base)[key]} &{line}" for key, line in overrides.items()}
    renamed, settings = parse(replace(network.graph, nodes=nodes)), Settings.parse(text)
    return Build(design, make_plan(renamed, settings, choose_ranges(renamed, settings, statistics)), names)


def precisions_in(plan: QuantPlan) -> dict[str, str]:
    """The layers and inputs that a user's own settings raise above int8."""
    chosen = tensor_settings(plan.network, plan.settings)
    raised = {
        name: own.trigger_float_op or ("int16" if own.activation_bits > 8 else "")
        for name, own in chosen.items()
    }
    return {name: precision for name, precision in raised.items() if precision}
