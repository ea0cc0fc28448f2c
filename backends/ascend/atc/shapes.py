"""ATC's shape flags."""

from collections.abc import Mapping, Sequence

from npubench.backends.ascend.atc.errors import AtcError
from npubench.backends.ascend.atc.interface import split_list
from npubench.models.inputs import InputSpec, Shape

_FEWEST_GEARS, _MOST_GEARS = 2, 100


def parse_input_shape(text: str) -> dict[str, Shape]:
    """The shapes in `--input_shape`. -1 marks an axis that gears set."""
    shapes = {}
    for item in split_list(text):
        # TensorFlow's names end in ":0".
        name, _, dims = item.rpartition(":")
        if "~" in dims:
            message = (
                f"Shape ranges ({item}) are not simulated. Use --dynamic_batch_size or --dynamic_image_size."
            )
            raise AtcError("E10001", message)
        shape = _integers(dims)
        if not name or shape is None:
            raise AtcError(
                "E10002", f'{item} in --input_shape is malformed. Write it as "a:1,3,224,224;b:1,5".'
            )
        if any(length == 0 or length < -1 for length in shape):
            raise AtcError(
                "E10011", f"{item} in --input_shape has a dimension that is neither positive nor -1."
            )
        shapes[name.strip()] = shape
    return shapes


def parse_gears(batches: str | None, sizes: str | None) -> list[Shape]:
    """Each gear's key. A static model has the one key ()."""
    if batches and sizes:
        raise AtcError("E10009", "--dynamic_batch_size and --dynamic_image_size exclude each other.")
    if not (batches or sizes):
        return [()]
    flag, length, example = (
        ("dynamic_batch_size", 1, "1,2,4") if batches else ("dynamic_image_size", 2, "224,224;448,448")
    )
    items = split_list(sizes or (batches or "").replace(",", ";"))
    gears = [_integers(item) or () for item in items]
    if any(len(gear) != length or min(gear) < 1 for gear in gears):
        raise AtcError("E10001", f'--{flag} takes positive whole numbers, as in "{example}".')
    if not _FEWEST_GEARS <= len(gears) <= _MOST_GEARS:
        code = "E10035" if len(gears) < _FEWEST_GEARS else "E10036"
        raise AtcError(code, f"--{flag} takes {_FEWEST_GEARS} to {_MOST_GEARS} gears, not {len(gears)}.")
    if len(set(gears)) < len(gears):
        raise AtcError("E10039", f"--{flag} gives a gear twice.")
    return gears


def shapes_in_gear(inputs: Sequence[InputSpec], given: Mapping[str, Shape], gear: Shape) -> dict[str, Shape]:
    """Every input's shape, with the gear's numbers in place of -1."""
    if gear and not any(-1 in shape for shape in given.values()):
        code, flag = ("E10031", "dynamic_batch_size") if len(gear) == 1 else ("E10001", "dynamic_image_size")
        raise AtcError(code, f"--{flag} needs -1 in --input_shape, on the axes that it sets.")
    shapes = {}
    for spec in inputs:
        declared = (-1,) if spec.shape is None else tuple(-1 if x is None else x for x in spec.shape)
        shape = given.get(spec.name, declared)
        open_axes = [axis for axis, length in enumerate(shape) if length == -1]
        if open_axes and not (gear and spec.name in given):
            raise AtcError(
                "E10001",
                f"Value [-1] for input [{spec.name}] is invalid. Give sizes in place of -1 in "
                f'--input_shape="{spec.name}:{",".join(map(str, shape))}", or add gears.',
            )
        first = open_axes[0] if open_axes and len(gear) == 2 else 0
        if open_axes and open_axes != list(range(first, first + len(gear))):
            axes = "the first axis" if len(gear) == 1 else "the height and the width"
            raise AtcError(
                "E10001", f"In --input_shape, {spec.name} must have -1 on {axes} and nowhere else."
            )
        lengths = iter(gear)
        shapes[spec.name] = tuple(next(lengths) if length == -1 else length for length in shape)
    return shapes


def _integers(text: str) -> Shape | None:
    try:
        return tuple(int(part) for part in text.split(",")) if text.strip() else ()
    except ValueError:
        return None
