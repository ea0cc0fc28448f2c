"""Reading ncnn's text .param format."""

from dataclasses import dataclass

import ncnn

_MAGIC = "7767517"
# The layers that ncnn2int8 quantizes, each with the number of its `int8_scale_term`.
_INT8_TERMS = {"Convolution": "8", "ConvolutionDepthWise": "8", "InnerProduct": "8", "Gemm": "18"}


@dataclass(frozen=True)
class Layer:
    type: str
    name: str
    bottoms: list[str]
    tops: list[str]
    settings: dict[str, str]

    @property
    def is_int8(self) -> bool:
        return self.settings.get(_INT8_TERMS.get(self.type, ""), "0") != "0"


def parse_layers(text: str) -> list[Layer]:
    """Raises `ValueError` for anything else than a text .param."""
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if len(lines) < 2 or lines[0] != [_MAGIC]:
        raise ValueError(f"it does not start with {_MAGIC}")
    if int(lines[1][0]) != len(lines) - 2:
        raise ValueError(f"it announces {lines[1][0]} layers and has {len(lines) - 2}")
    layers = []
    for kind, name, bottoms, tops, *rest in lines[2:]:
        reads, blobs = int(bottoms), int(bottoms) + int(tops)
        settings = dict(setting.partition("=")[::2] for setting in rest[blobs:])
        layers.append(Layer(kind, name, rest[:reads], rest[reads:blobs], settings))
    return layers


def missing_types(layers: list[Layer]) -> list[str]:
    """The layer types that this build of ncnn lacks."""
    return [kind for kind in dict.fromkeys(layer.type for layer in layers) if ncnn.create_layer(kind) is None]
