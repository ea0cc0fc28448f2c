"""`bench atc`."""

from collections.abc import Callable
from typing import Any

import click

from npubench.reports.formatting import visible

_FLAGS = {
    "model": "The ONNX file.",
    "framework": "5, for ONNX.",
    "output": "Where to write; .om is appended.",
    "soc_version": "Ascend310, Ascend310B1, Ascend310B4, Ascend310P3 (the default), SS928, ...",
    "input_shape": '"a:1,3,224,224;b:1,5". -1 marks an axis that gears set.',
    "input_format": "NCHW, NCDHW or ND.",
    "insert_op_conf": "A static AIPP file.",
    "precision_mode": "force_fp16 (the default), allow_fp32_to_fp16, force_fp32, must_keep_origin_dtype or "
    "allow_mix_precision.",
    "precision_mode_v2": "fp16, cube_fp16in_fp32out, origin or mixed_float16.",
    "keep_dtype": "A file with one node name or OpType::Name a line; those stay in fp32.",
    "modify_mixlist": "A JSON file that edits the lists of allow_mix_precision.",
    "input_fp16_nodes": '"a;b": these inputs take fp16.',
    "output_type": 'FP32, FP16, UINT8, INT8, ..., or "node:0:FP16;...".',
    "out_nodes": '"node:0;node2:1", or tensor names.',
    "dynamic_batch_size": '"1,2,4,8".',
    "dynamic_image_size": '"224,224;448,448".',
    "is_weight_clip": "1 (the default) clips weights to the fp16 range.",
    "overflow_mode": "saturate or inf, in place of the chip's own. ATC has no such flag.",
    "log": "debug, info, warning, error or null.",
}
# Accepted so that real command lines work. All but dynamic_dims change only the code that the chip would run.
_UNLISTED = (
    "aicore_num",
    "auto_tune_mode",
    "buffer_optimize",
    "check_report",
    "core_type",
    "debug_dir",
    "disable_reuse_memory",
    "display_model_info",
    "dynamic_dims",
    "enable_single_stream",
    "enable_small_channel",
    "fusion_switch_file",
    "host_env_cpu",
    "host_env_os",
    "mode",
    "op_compiler_cache_dir",
    "op_compiler_cache_mode",
    "op_debug_level",
    "op_precision_mode",
    "op_select_implmode",
    "optypelist_for_implmode",
    "weight",
)


def _with_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    for name in reversed((*_FLAGS, *_UNLISTED)):
        function = click.option(f"--{name}", help=_FLAGS.get(name), hidden=name in _UNLISTED)(function)
    return function


@click.command(context_settings={"token_normalize_func": lambda name: name.replace("-", "_")})
@_with_flags
def command(**flags: str | None) -> None:
    """Convert ONNX to a simulated .om, with ATC's flags.

    The file runs under `bench exec` and `bench msame`, and not on a real chip.

    \b
    Example:
      bench atc --model=resnet50.onnx --framework=5 --output=resnet50 \\
        --soc_version=Ascend310P3 --input_shape="input:1,3,224,224"
    """
    click.echo("ATC start working now, please wait for a moment.")
    from npubench.backends.ascend.atc.errors import AtcError
    from npubench.backends.ascend.atc.tool import convert

    try:
        path, findings = convert({name: text for name, text in flags.items() if text is not None})
    except AtcError as error:
        click.echo(
            "ATC run failed, Please check the detail log, Try 'bench atc --help' for more "
            f"information\n{visible(error)}"
        )
        raise click.exceptions.Exit(error.exit_code) from error
    click.echo("ATC run success, welcome to the next use.")
    click.echo(visible(f"Wrote {path}, which runs only in npubench's simulator."))
    for finding in findings:
        click.echo(visible(f"Warning: {finding.message}"))
