"""Whether a CANN release would convert a model, judged on the user's own file."""

from npubench.backends.ascend.atc.errors import AtcError
from npubench.models.model import Model
from npubench.quant.targets.ascend.soc import Soc

_WITHOUT_KERNEL = ("String", "RegexFullMatch", "TfIdfVectorizer", "ImageDecoder", "Optional")


def opset_refusal(model: Model, soc: Soc) -> AtcError | None:
    """ATC's error for an opset that it does not parse, or None.

    Exporting again cures these, so the simulation's results still hold.
    """
    opset, accepted = model.source_opset, soc.opsets
    cure = (
        f"Export the model again with opset_version={accepted[-1]}, or deploy the file that "
        f"`bench export --backend ascend --soc {soc.name}` writes."
    )
    if opset not in accepted:
        return AtcError(
            "E19010",
            f"No parser is registered for opset {opset}: ATC for {soc.name} takes opsets {accepted[0]} to "
            f"{accepted[-1]}. {cure}",
        )
    if opset == 10 and "Resize" in model.source_operators:
        return AtcError(
            "E19010",
            f"No parser is registered for Op [{model.source_operators['Resize']}, optype "
            f"[ai.onnx::10::Resize]]. {cure}",
        )
    return None


def operator_refusal(model: Model) -> AtcError | None:
    """ATC's error for an operator that it has no parser or kernel for, or None."""
    for node in model.graph.nodes:
        if node.domain:
            return AtcError(
                "E19010",
                f"No parser is registered for Op [{node.name}, optype [{node.domain}::{node.op}]]. "
                "Export the model with standard ONNX operators only.",
            )
        if node.op.startswith(_WITHOUT_KERNEL):
            return AtcError(
                "EZ3003",
                f"No kernel is found for [{node.name}], optype [{node.op}]. Do that step on the host.",
            )
    return None
