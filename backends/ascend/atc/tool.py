"""ATC's command line, once its flags are split into names and texts."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from npubench.backends.ascend.atc.acceptance import operator_refusal, opset_refusal
from npubench.backends.ascend.atc.compiler import compile_om
from npubench.backends.ascend.atc.errors import AtcError
from npubench.backends.ascend.atc.interface import check_is_input
from npubench.backends.ascend.atc.shapes import parse_gears, parse_input_shape, shapes_in_gear
from npubench.backends.ascend.atc.source import OnnxSource
from npubench.backends.ascend.om import OM
from npubench.backends.ascend.options import V2_MODES, AscendOptions
from npubench.backends.container import ForeignFileError
from npubench.findings import Finding
from npubench.models.inputs import Shape
from npubench.models.model import Model
from npubench.validation import problems

_REQUIRED = ("model", "framework", "output")
_CHOICES = {
    "log": ("debug", "info", "warning", "error", "null"),
    "input_format": ("NCHW", "NCDHW", "ND"),
    "precision_mode_v2": tuple(V2_MODES),
    "mode": ("0",),
    "enable_small_channel": ("0", "1"),
}
_OTHER_FRAMEWORKS = {"0": "Caffe", "1": "MindSpore", "3": "TensorFlow"}


def convert(flags: Mapping[str, str]) -> tuple[Path, list[Finding]]:
    """Write the `.om` that `flags` describe, or raise `AtcError`."""
    _check_flags(flags)
    options = _options(flags)
    gears = parse_gears(flags.get("dynamic_batch_size"), flags.get("dynamic_image_size"))
    given = parse_input_shape(flags.get("input_shape", ""))
    path = Path(f"{flags['output']}.om").expanduser()
    if path.name == ".om":
        raise AtcError("E19000", f"--output={flags['output']} is a folder. Add the model's name to it.")
    try:
        OM.check_replaceable(path)
        return path, _convert(flags, options, given, gears, path)
    except ForeignFileError as error:
        raise AtcError("E19000", str(error)) from error
    except OSError as error:
        raise AtcError("E19001", f"Cannot write {path}: {error.strerror}.") from error


def _convert(
    flags: Mapping[str, str],
    options: AscendOptions,
    given: Mapping[str, Shape],
    gears: list[Shape],
    path: Path,
) -> list[Finding]:
    source = OnnxSource(Path(flags["model"]).expanduser())
    for name in given:
        check_is_input(name, [spec.name for spec in source.inputs], list(source.nodes), "input_shape")
    shapes = [shapes_in_gear(source.inputs, given, gear) for gear in gears]
    outputs = source.outputs(flags.get("out_nodes", ""))
    options = _with_output_types(options, source, outputs)

    def models() -> Iterator[tuple[Shape, Model]]:
        for gear, model in zip(gears, source.models(shapes, outputs), strict=True):
            if refusal := operator_refusal(model) or opset_refusal(model, options.soc):
                raise refusal
            if len(source.domains) > 1:
                message = (
                    f"The model imports the domains {', '.join(source.domains)}. Keep only ai.onnx in "
                    "opset_import."
                )
                raise AtcError("E16005", message)
            yield gear, model

    half_inputs = [spec.name for spec in source.inputs if spec.file_dtype == "float16"]
    return list(compile_om(models(), options, path, half_inputs)[1])


def _with_output_types(options: AscendOptions, source: OnnxSource, outputs: list[str]) -> AscendOptions:
    """Loading lifts fp16 to fp32 and folds nodes away, so settle the outputs' types from the file."""
    types = [f"{name}:FP16" for name in source.half_outputs if not outputs or name in outputs]
    for item in options.output_type.split(";"):
        target, _, kind = item.rpartition(":")
        types.append(f"{source.outputs(target)[0]}:{kind}" if target else kind)
    return options.model_copy(update={"output_type": ";".join(types)})


def _check_flags(flags: Mapping[str, str]) -> None:
    for name in _REQUIRED:
        if name not in flags:
            raise AtcError("E10007", f"--{name} is required.{' It is 5 for ONNX.' * (name == 'framework')}")
    for name in (*_REQUIRED, "soc_version"):
        if flags.get(name) == "":
            raise AtcError("E10004", f"The value of --{name} is empty.")
    if flags["framework"] != "5":
        other = _OTHER_FRAMEWORKS.get(flags["framework"], "unknown")
        raise AtcError("E10001", f"--framework={flags['framework']} is {other}. Only ONNX, 5, is simulated.")
    for name, choices in _CHOICES.items():
        if flags.get(name) and flags[name] not in choices:
            code = "E10010" if name == "log" else "E10001"
            raise AtcError(code, f"--{name} must be one of {', '.join(choices)}, not {flags[name]}.")
    if flags.get("precision_mode") and flags.get("precision_mode_v2"):
        raise AtcError("E10056", "--precision_mode and --precision_mode_v2 exclude each other.")
    if flags.get("dynamic_dims"):
        if flags.get("dynamic_batch_size") or flags.get("dynamic_image_size"):
            raise AtcError("E10009", "--dynamic_dims excludes the other dynamic flags.")
        raise AtcError(
            "E10001", "--dynamic_dims is not simulated. Use --dynamic_batch_size or --dynamic_image_size."
        )


def _options(flags: Mapping[str, str]) -> AscendOptions:
    # Scripts pass an empty text for a setting that they leave out.
    settings = {name: text for name, text in flags.items() if text and name in AscendOptions.model_fields}
    if flags.get("precision_mode_v2"):
        settings["precision_mode"] = flags["precision_mode_v2"]
    try:
        return AscendOptions.model_validate(settings)
    except ValidationError as error:
        problem = problems(error)[0]
        raise AtcError(
            "E10001", f"Value [{problem.value}] for --{problem.key} is invalid. {problem.reason}."
        ) from error
