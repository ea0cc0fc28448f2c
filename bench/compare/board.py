"""Reading a board's outputs, one sample at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from npubench.bench.compare.board_files import Part
from npubench.errors import InputError
from npubench.models.data.arrays import AnyArray, MemoryArray, StoredArray
from npubench.models.graph import Array, TensorSpec
from npubench.quant.comparison.quantization import Quantization

_Dtype = np.dtype[Any]


@dataclass(frozen=True)
class Column:
    """One output's samples. `saved_as` is the output whose place they had, which is another if sizes tell."""

    parts: Sequence[Part]
    dtype: _Dtype
    size: int
    saved_as: str

    def samples(self) -> Iterator[Array]:
        """Flat, and in their stored type."""
        return chain.from_iterable(map(self._samples_of, self.parts))

    def _samples_of(self, part: Part) -> Iterator[Array]:
        array = _opened(part, self.dtype)
        return (x.astype(self.dtype, copy=False) for x in array.pieces(prod(array.shape) // self.size))


def open_columns(
    found: Mapping[str, Sequence[Part]],
    specs: Mapping[str, TensorSpec],
    formats: Mapping[str, Quantization],
    samples: int,
    available: int,
) -> dict[str, Column]:
    """Each output's samples, in the type that the sizes of its files imply.

    The board may have run the first `samples`, or all that are `available`.
    """
    lengths = {name: [_length(part) for part in parts] for name, parts in found.items()}

    def column(name: str, saved_as: str) -> Column | None:
        parts, size = found[saved_as], specs[name].size
        for count in (samples, available):
            for dtype, unit in _readings(parts[0], specs[name], formats.get(name)):
                whole = all(length and length % (size * unit) == 0 for length in lengths[saved_as])
                if whole and sum(lengths[saved_as]) == count * size * unit and _may_hold(parts, count):
                    return Column(parts, dtype, size, saved_as)
        return None

    columns = {name: fitting for name in found if (fitting := column(name, name))}
    for name in (name for name in found if name not in columns):
        taken = {column.saved_as for column in columns.values()}
        others = [fitting for other in found if other not in taken and (fitting := column(name, other))]
        if not others:
            raise _misfit(specs[name], found[name], lengths[name], formats.get(name), samples)
        columns[name] = others[0]
    for name, chosen in columns.items():
        if chosen.dtype.kind != "f" and specs[name].is_float and name not in formats:
            raise InputError(
                f"{chosen.parts[0]} holds integers, but {name} is a float tensor. Give --backend noe, or "
                f"--quantization {name}=SCALE,ZERO_POINT,TYPE."
            )
    return {name: columns[name] for name in found}


def _is_raw(part: Part) -> bool:
    return isinstance(part, Path) and part.suffix.lower() != ".txt"


def _may_hold(parts: Sequence[Part], count: int) -> bool:
    """Two files of float32 must not pass for four samples of float16."""
    return not _is_raw(parts[0]) or len(parts) in (1, count)


def _readings(part: Part, spec: TensorSpec, stored: Quantization | None) -> list[tuple[_Dtype, int]]:
    """The types that the part may hold, likeliest first, and what one value adds to its length."""
    if isinstance(part, StoredArray):
        return [(part.dtype.newbyteorder("="), 1)]
    if not _is_raw(part):
        return [(spec.dtype, 1)]
    names = [*([stored.dtype] if stored else []), spec.dtype.name, "float16" if spec.is_float else "int32"]
    return [(np.dtype(name), np.dtype(name).itemsize) for name in dict.fromkeys(names)]


def _length(part: Part) -> int:
    """In bytes for a raw file, and otherwise in values."""
    return prod(_opened(part, np.dtype(np.uint8)).shape)


def _opened(part: Part, dtype: _Dtype) -> AnyArray:
    if isinstance(part, StoredArray):
        return part
    if _is_raw(part):
        return StoredArray(part, (part.stat().st_size // dtype.itemsize,), dtype)
    try:
        return MemoryArray(np.array(part.read_text("utf-8-sig").replace(",", " ").split(), np.float64))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {part} as numbers in UTF-8 text: {error}.") from error


def _misfit(
    spec: TensorSpec, parts: Sequence[Part], lengths: Sequence[int], stored: Quantization | None, samples: int
) -> InputError:
    readings, unit = _readings(parts[0], spec, stored), "bytes" if _is_raw(parts[0]) else "values"
    for _, width in readings:
        if all(length and length % (spec.size * width) == 0 for length in lengths):
            count = (
                len(parts) if _is_raw(parts[0]) and len(parts) > 1 else sum(lengths) // (spec.size * width)
            )
            if count != samples:
                fix = (
                    f"give --max-samples {count} if it ran the first ones"
                    if count < samples
                    else "check both"
                )
                return InputError(
                    f"The board's outputs hold {count} samples of {spec.name}, but --input has "
                    f"{samples}; {fix}."
                )
    sizes = [spec.size * width for _, width in readings]
    part, length = next(
        (pair for pair in zip(parts, lengths, strict=True) if pair[1] not in sizes), (parts[0], lengths[0])
    )
    each = " or ".join(
        f"{size:,}" + f" as {dtype}" * (unit == "bytes")
        for size, (dtype, _) in zip(sizes, readings, strict=True)
    )
    return InputError(
        f"{part} has {length:,} {unit}, but each of the {samples} samples of {spec.name} "
        f"{list(spec.shape)} has {each}."
    )
