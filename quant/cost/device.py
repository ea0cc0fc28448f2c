"""A device file: a chip's published figures, what was fitted to its timings, and how far that holds."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from npubench.errors import InputError

Precision = Literal["int8", "int16", "float16", "float32"]
BYTES: dict[str, int] = {"int8": 1, "int16": 2, "float16": 2, "float32": 4}
FOLDER = Path(__file__).with_name("devices")

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Hardware(_Table):
    """`matrix_macs` and `vector_bytes` are for one core and cycle. A matrix product in a precision that
    `matrix_macs` lacks runs on the vector unit."""

    cores: _Positive
    mhz: _Positive
    matrix_macs: dict[Precision, _Positive]
    vector_bytes: _Positive
    ddr_gb_per_s: _Positive
    buffer_mib: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    source: str


class Parameters(_Table):
    """Each efficiency is the share of the peak that kernels reach. The bytes are for one core and cycle."""

    launch_cycles: _Positive
    matrix_efficiency: _Positive
    vector_efficiency: _Positive
    ddr_efficiency: _Positive
    buffer_bytes: _Positive
    reorder_bytes: _Positive


class Evidence(_Table):
    """What the parameters were fitted to. The real time lies between `low` and `high` times the estimate."""

    timings: Annotated[int, Field(ge=0)]
    low: Annotated[float, Field(gt=0, le=1)]
    high: Annotated[float, Field(ge=1, allow_inf_nan=False)]
    macs: tuple[int, int]
    batches: tuple[int, int]
    operators: list[str]
    #: Operators of models that ran far slower than estimated, and by what factor.
    suspects: dict[str, _Positive] = Field(default_factory=dict)
    caveats: list[str] = Field(default_factory=list)


class Device(_Table):
    name: str
    #: The built-in device that this is, or was refitted from.
    chip: str
    backend: Literal["ascend", "noe"]
    precision: Precision
    hardware: Hardware
    parameters: Parameters
    evidence: Evidence

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.precision not in self.hardware.matrix_macs:
            raise ValueError(f"hardware.matrix_macs needs an entry for {self.precision}")
        return self

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=2) + "\n", "utf-8")


def device_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.json"))


def load_device(name: str | Path) -> Device:
    """A built-in device by its name, in any case and with or without "Ascend", or else a device file."""
    spelling = "".join(filter(str.isalnum, str(name))).lower()
    for known in device_names():
        if isinstance(name, str) and known.lower() in (spelling, f"ascend{spelling}"):
            return _read(FOLDER / f"{known}.json")
    path = Path(name).expanduser()
    if not path.suffix and not path.is_file():
        raise InputError(
            f"There is no device {str(name)!r}. Choose from {', '.join(device_names())}, or give a file from "
            "`bench refit`."
        )
    return _read(path)


def _read(path: Path) -> Device:
    try:
        return Device.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the device file {path} as UTF-8 text: {error}") from error
    except ValidationError as error:
        problem = error.errors()[0]
        where = "".join(f"{part}: " for part in problem["loc"])
        raise InputError(
            f"{path} is not a device file ({where}{problem['msg']}). Write one with `bench refit`."
        ) from error
