"""The estimate that a row carries beside its accuracy."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from npubench.backends.base import Artifact
from npubench.errors import NpubenchError
from npubench.findings import Finding

if TYPE_CHECKING:
    from npubench.quant.cost.estimate import Estimate


def with_estimate(artifact: Artifact, estimate: Callable[[], "Estimate"]) -> Artifact:
    """The artifact with its estimate, or with a finding that says why it has none."""
    try:
        return replace(artifact, facts=artifact.facts | {"estimate": estimate().summary()})
    except Exception as error:  # noqa: BLE001 - Whatever it is, the model can still be run and judged.
        reason = str(error) if isinstance(error, NpubenchError) else f"The cost model raised {error!r}."
        finding = Finding("no-estimate", f"The time on the chip could not be estimated. {reason}")
        return replace(artifact, findings=(*artifact.findings, finding))
