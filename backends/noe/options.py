"""The `noe` backend's settings: a cfg, saved ranges, and any [Optimizer] key that is simulated."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, create_model, model_validator

from npubench.backends.base import Options
from npubench.errors import InputError
from npubench.findings import Finding
from npubench.quant.cfg import read_cfg
from npubench.quant.targets.noe.settings import KEYS, RECOMMENDED, Settings

_CALIBRATION_KEYS = (
    "calibration_strategy_for_activation",
    "calibration_batch_size",
    "running_statistic_momentum",
)


class BaseNoeOptions(Options):
    cfg: Path | None = Field(None, description="A cixbuild file to take the settings from.")
    ranges: Path | None = Field(None, description="A quant.json whose ranges replace calibration.")
    device_file: Path | None = Field(None, description="A file from `bench refit`, for the chip's estimate.")
    exact_ranges: bool | None = Field(
        None,
        description="Calibrate with the vendor's float64 sums, for its very integers. Default: when quick.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ranges and (idle := [key for key in self._stated() if key in _CALIBRATION_KEYS]):
            raise InputError(
                f"Saved ranges replace calibration, so {idle[0]} would do nothing. Give one or the other."
            )
        self.settings()
        return self

    def files(self) -> list[Path]:
        opt_config = self.cfg and read_cfg(self.cfg).opt_config
        return super().files() + ([opt_config] if opt_config else [])

    def settings(self) -> Settings:
        stated = self._stated()
        settings = read_cfg(self.cfg).settings(stated) if self.cfg else Settings.parse(RECOMMENDED | stated)
        return replace(settings, exact_ranges=self.exact_ranges)

    def findings(self) -> list[Finding]:
        found = list(read_cfg(self.cfg).findings()) if self.cfg else []
        if self.ranges:
            # The name alone: a finding is cached, and may come from another machine's copy of the file.
            message = f"The ranges come from {self.ranges.name}, not from calibration."
            found.append(Finding("saved-ranges", message, "note"))
        return found

    def _stated(self) -> dict[str, str]:
        return {key: value for key, value in self if key in KEYS and value is not None}


_Text = Annotated[str | None, BeforeValidator(lambda value: value if value is None else str(value))]
_FIELDS: dict[str, Any] = {
    key: (_Text, Field(None, description="As in a cfg's [Optimizer].")) for key in KEYS
}
NoeOptions = create_model("NoeOptions", __base__=BaseNoeOptions, __module__=__name__, **_FIELDS)
