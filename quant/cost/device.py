"""A device file: a chip's specification, what was fitted to its timings, and how far that holds."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from npubench.errors import InputError
from npubench.files import replacing
from npubench.validation import problems

if TYPE_CHECKING:
    from npubench.quant.cost.evidence import BoardFit

Precision = Literal["int8", "int16", "float16", "float32"]
BYTES: dict[str, int] = {"int8": 1, "int16": 2, "float16": 2, "float32": 4}
FOLDER = Path(__file__).with_name("devices")
NCNN_FOLDER = FOLDER / "ncnn"
#: How far each end of the range moves where there is no timing to go by.
WIDENING = 1.5

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Table(BaseModel):
    """A part of a device file."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Hardware(Table):
    """An NPU's published specification.

    `matrix_macs` and `vector_bytes` are for one core and cycle. A matrix product in a precision that
    `matrix_macs` lacks runs on the vector unit.
    """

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
    """What is fitted of an NPU.

    Each efficiency is the share of the peak that kernels reach. The bytes are for one core and cycle.
    """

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
    if TYPE_CHECKING:
        # Each kind declares its own, where its file has them.
        parameters: Any

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read the device file {path} as UTF-8 text: {error}") from error
        except ValidationError as error:
            problem = problems(error)[0]
            where = f"{problem.key}: " if problem.key else ""
            raise InputError(
                f"{path} is not a device file for {cls.runs} ({where}{problem.reason}). Write one with "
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
        if self.chip not in (chips := sorted(set(_npu_names().values()))):
            raise ValueError(f"chip must be one of {', '.join(chips)}")
        return self


class Devices(ABC):
    """The devices that one backend runs on. They have one kind of `processor`."""

    processor: Literal["npu", "cpu", "gpu"]
    #: The program whose output `fit_logs` reads. Without one, a refit takes timings of the user's own models.
    benchmark = ""

    @abstractmethod
    def find(self, name: str | Path) -> DeviceFile | None:
        """The device of that name or file, or None if it is another backend's."""

    @abstractmethod
    def settings(self, name: str | None, threads: int | None, stated: Mapping[str, Any]) -> dict[str, Any]:
        """The backend's settings for `--device` and `--threads`, refused if the `stated` ones clash."""

    def fit_logs(self, name: str, logs: Mapping[str, str], board: str, big_cores: int | None) -> "BoardFit":
        """Fit a device to the output of `benchmark`, given by file name, and call it after `board`."""
        raise NotImplementedError


@dataclass
class NpuDevices(Devices):
    """The NPUs of a backend with a `device_file` setting. `chip_setting` chooses among several `chips`."""

    chips: Collection[str]
    chip_setting: str = ""
    processor = "npu"

    def find(self, name: str | Path) -> Device | None:
        device = None if is_cpu_or_gpu(name) else load_device(name)
        return device if device and device.chip in self.chips else None

    def settings(self, name: str | None, threads: int | None, stated: Mapping[str, Any]) -> dict[str, Any]:
        if threads:
            npu = load_device(name).name if name else "an NPU"
            raise InputError(f"--threads is for a board that runs ncnn, and has no effect on {npu}.")
        if not name:
            return {}
        chip = load_device(name).chip
        if (soc := stated.get(self.chip_setting)) and load_device(str(soc)).chip != chip:
            raise InputError(f"--device is {chip}, but the SoC is {soc}. Give only one of them.")
        file = None if _plain(name) in _npu_names() else Path(name).expanduser()
        return {"device_file": file} | ({self.chip_setting: chip} if self.chip_setting else {})


def device_names(folder: Path = FOLDER) -> list[str]:
    """The built-in devices that have a file in the folder."""
    return sorted(path.stem for path in folder.glob("[A-Z]*.json"))


def load_device(name: str | Path) -> Device:
    """A built-in NPU by its name or an alias, in any case, or else a device file."""
    if chip := _npu_names().get(_plain(name)):
        return _built_in_npu(chip)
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


def built_in_processor(name: str | Path) -> str | None:
    """The built-in CPU or GPU of that name, in any case. A board's name means its CPU."""
    names = {_plain(each): each for each in device_names(NCNN_FOLDER)}
    return names.get(_plain(name)) or names.get(f"{_plain(name)}cpu")


def is_cpu_or_gpu(name: str | Path) -> bool:
    """Whether a name or a device file is that of a board's CPU or GPU, rather than an NPU's."""
    if built_in_processor(name):
        return True
    with suppress(OSError, ValueError, TypeError):
        return "runtime" in json.loads(Path(name).expanduser().read_bytes())
    return False


def _plain(name: str | Path) -> str:
    """The same for every way to type a device's name, and empty for a path."""
    return "".join(filter(str.isalnum, name)).lower() if isinstance(name, str) and "/" not in name else ""


@cache
def _other_names(kind: Literal["aliases", "stand_ins"]) -> dict[str, str]:
    """Other spellings of chips, or the chips with no file and the device that stands in for each."""
    return dict(json.loads((FOLDER / "names.json").read_bytes())[kind])


@cache
def _npu_names() -> dict[str, str]:
    names = {name: name for name in (*device_names(), *_other_names("stand_ins"))} | _other_names("aliases")
    return {_plain(name): chip for name, chip in names.items()}


def _built_in_npu(chip: str) -> Device:
    device = Device.read(FOLDER / f"{_other_names('stand_ins').get(chip, chip)}.json")
    if chip == device.name:
        return device
    known = device.evidence
    caveat = f"{chip} has no device file and no published timing, so this is the estimate for {device.name}."
    evidence = known.widened().model_copy(update={"timings": 0, "caveats": [caveat, *known.caveats]})
    return device.model_copy(update={"name": chip, "chip": chip, "evidence": evidence})
