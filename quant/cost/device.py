"""A device file: a chip's published figures, what was fitted to its timings, and how far that holds."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from npubench.errors import InputError
from npubench.files import replacing
from npubench.quant.targets.ascend.soc import SOCS, find_soc

Precision = Literal["int8", "int16", "float16", "float32"]
BYTES: dict[str, int] = {"int8": 1, "int16": 2, "float16": 2, "float32": 4}
CIX = "CixP1"
FOLDER = Path(__file__).with_name("devices")
NCNN_FOLDER = FOLDER / "ncnn"
#: How far each end of the range moves where there is no timing to go by.
WIDENING = 1.5

_STAND_INS = {
    "Ascend310B2": "Ascend310B1",
    "Ascend310B3": "Ascend310B4",
    **{f"Ascend310P{variant}": "Ascend310P3" for variant in (1, 5, 7)},
}
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Hardware(Table):
    """`matrix_macs` and `vector_bytes` are for one core and cycle. A matrix product in a precision that
    `matrix_macs` lacks runs on the vector unit."""

    cores: Positive
    mhz: Positive
    matrix_macs: dict[Precision, Positive]
    vector_bytes: Positive
    ddr_gb_per_s: Positive
    buffer_mib: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    #: Feature maps are stored in blocks of channels, as on Ascend, and not with the channels last.
    blocked_layout: bool = True
    source: str


class Parameters(Table):
    """Each efficiency is the share of the peak that kernels reach. The bytes are for one core and cycle."""

    start_cycles: Positive
    launch_cycles: Positive
    matrix_efficiency: Positive
    depthwise_efficiency: Positive
    vector_efficiency: Positive
    ddr_efficiency: Positive
    buffer_bytes: Positive
    reorder_bytes: Positive


class Evidence(Table):
    """What the parameters were fitted to. The real time lies between `low` and `high` times the estimate."""

    timings: Annotated[int, Field(ge=0)]
    low: Annotated[float, Field(gt=0, le=1)]
    high: Annotated[float, Field(ge=1, allow_inf_nan=False)]
    macs: tuple[int, int]
    batches: tuple[int, int]
    operators: list[str]
    #: Operators of models that ran far slower than estimated, and by what factor.
    suspects: dict[str, Positive] = Field(default_factory=dict)
    caveats: list[str] = Field(default_factory=list)

    def widened(self) -> Self:
        ends = {"low": round(self.low / WIDENING, 3), "high": round(self.high * WIDENING, 3)}
        return self.model_copy(update=ends)


class DeviceFile(Table):
    """What the devices of every cost model have."""

    #: For messages.
    runs: ClassVar[str]

    name: str
    #: The built-in device that this is, or was refitted from.
    chip: str
    evidence: Evidence

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read the device file {path} as UTF-8 text: {error}") from error
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            raise InputError(
                f"{path} is not a device file for {cls.runs} ({where}{problem['msg']}). Write one with "
                "`bench refit`."
            ) from error

    def write(self, path: Path) -> None:
        with replacing(path) as scratch:
            scratch.write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n", "utf-8")


class Device(DeviceFile):
    """An NPU."""

    runs = "an NPU"

    precision: Precision
    hardware: Hardware
    parameters: Parameters

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.precision not in self.hardware.matrix_macs:
            raise ValueError(f"hardware.matrix_macs needs an entry for {self.precision}")
        if self.chip != CIX and self.chip not in SOCS:
            raise ValueError(f"chip must be one of {', '.join([*SOCS, CIX])}")
        return self


def device_names(folder: Path = FOLDER) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.json"))


def plain_name(name: str) -> str:
    """The same for every way to type a device's name."""
    return "".join(filter(str.isalnum, name)).lower()


def is_built_in(name: str) -> bool:
    with suppress(ValueError):
        return bool(_is_cix(name) or find_soc(name))
    return False


def _is_cix(name: str) -> bool:
    return plain_name(name) == plain_name(CIX)


def load_device(name: str | Path) -> Device:
    """A built-in device by its name, in any case and with or without "Ascend", or else a device file."""
    if isinstance(name, str) and is_built_in(name):
        return Device.read(FOLDER / f"{CIX}.json") if _is_cix(name) else _ascend(find_soc(name).name)
    path = Path(name).expanduser()
    if not path.suffix and not path.is_file():
        names = ", ".join(device_names() + device_names(NCNN_FOLDER))
        raise InputError(
            f"There is no device {str(name)!r}. Choose from {names}, or give a file from `bench refit`."
        )
    return Device.read(path)


def device_for(chip: str, file: Path | None) -> Device:
    """The device that estimates a model built for `chip`: a user's own, or else the built-in one."""
    device = load_device(file or chip)
    if device.chip != chip:
        raise InputError(
            f"{file} describes {device.chip}, but the model is built for {chip}. Give a device file for "
            f"{chip}, or choose the other chip."
        )
    return device


def _ascend(soc: str) -> Device:
    device = Device.read(FOLDER / f"{_STAND_INS.get(soc, soc)}.json")
    if soc == device.name:
        return device
    known = device.evidence
    caveat = f"{soc} has no device file and no published timing, so this is the estimate for {device.name}."
    evidence = known.widened().model_copy(update={"timings": 0, "caveats": [caveat, *known.caveats]})
    return device.model_copy(update={"name": soc, "chip": soc, "evidence": evidence})
