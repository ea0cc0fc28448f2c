"""The Cix NPU's tuner: its passes, and its rules as tuning asks for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from npubench.quant.core.layers import LayerGraph, Operator
from npubench.quant.core.plan import QuantPlan
from npubench.quant.core.target import QuantTarget
from npubench.quant.targets.noe.network import NoeLayerGraph
from npubench.quant.targets.noe.plan import NoePlan
from npubench.quant.targets.noe.ranges import tensor_settings
from npubench.quant.targets.noe.rules import Output, Rule
from npubench.quant.targets.noe.settings import LayerSettings
from npubench.quant.targets.noe.tuning.multipliers import NoeWeightRounding
from npubench.quant.tuning.passes.clipping import TIGHTER_CLIPPING, Clipping
from npubench.quant.tuning.passes.equalization import Equalization
from npubench.quant.tuning.passes.mixed_precision import MixedPrecision
from npubench.quant.tuning.passes.pooling import Pooling
from npubench.quant.tuning.search import MODEL_FILE, PassTuner


@dataclass
class NoeTuner(PassTuner):
    """Writes a float model and the cfg and calibration data with which cixbuild quantizes it best."""

    quantizer: QuantTarget
    exact_ranges: bool | None = None

    passes = (
        Clipping(),
        Equalization(),
        Pooling(),
        TIGHTER_CLIPPING,
        NoeWeightRounding(),
        MixedPrecision(NoeWeightRounding(), ("int16", "float16")),
    )
    entry = "tuned.cfg"
    files = (MODEL_FILE, entry, "tuned-calib.np[yz]", "tuned-layers.json")
    device = "CixP1"
    momentum = LayerSettings.running_statistic_momentum

    def settings(self, folder: Path) -> dict[str, object]:
        return {} if self.exact_ranges is None else {"exact_ranges": self.exact_ranges}

    def calibrated_layers(self, network: LayerGraph) -> list[Operator]:
        by_rule = Output.INHERITED, Output.PROBABILITY
        return [layer for layer, rule in _ruled(network) if rule.output not in by_rule and not rule.floating]

    def inheriting_layers(self, network: LayerGraph) -> set[str]:
        return {layer.outputs[0] for layer, rule in _ruled(network) if rule.output is Output.INHERITED}

    def precisions_in(self, plan: QuantPlan) -> dict[str, str]:
        own = cast(NoePlan, plan)
        return {
            name: chosen.trigger_float_op or "int16"
            for name, chosen in tensor_settings(own.network, own.settings).items()
            if chosen.trigger_float_op or chosen.activation_bits > 8
        }


def _ruled(network: LayerGraph) -> list[tuple[Operator, Rule]]:
    return list(zip(network.layers, cast(NoeLayerGraph, network).rules, strict=True))
