"""The Cix target with the simulated `.cix` as its product."""

from pathlib import Path

from npubench.backends.noe.cix import CIX, write_cix
from npubench.quant.core.plan import QuantPlan
from npubench.quant.core.program import Program
from npubench.quant.targets.noe.target import NoeQuantTarget


class CixQuantizer(NoeQuantTarget):
    """What `bench quantize` runs in cixbuild's place."""

    def file_stem(self, name: str) -> str:
        stated = Path(self.cfg.builder.get("outputs", "")).name if self.cfg else ""
        return stated.removesuffix(".cix") or name

    def check_replaceable(self, model: Path) -> None:
        CIX.check_replaceable(model.with_suffix(".cix"))

    def save(self, plan: QuantPlan, program: Program | None, model: Path) -> list[Path]:
        write_cix(model.with_suffix(".cix"), program or self.lower(plan))
        return [model.with_suffix(".cix")]
