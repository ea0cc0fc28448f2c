"""`bench export`."""

import shlex
from typing import Any

import click

from npubench.bench.cli.options.backend import backend_options, take_options
from npubench.bench.cli.options.common import out_option, progress_option, threads_option
from npubench.bench.cli.options.workload import workload_options


@click.command()
@click.option("--backend", metavar="NAME", required=True, help="ncnn, ascend, noe, or any other one backend.")
@workload_options
@backend_options
@threads_option
@click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    metavar="SECONDS",
    help="Stop the backend's worker if one step takes longer (default 300).",
)
@progress_option
@out_option()
def command(**keywords: Any) -> None:
    """Write the files to deploy, and give the vendor's next command.

    They are what `bench run` measures with the same options: ncnn's .param and .bin, an ONNX model that ATC
    takes, or cixbuild's model, cfg and calibration data. export.json says how to use them.

    \b
    Examples:
      bench export model.onnx --backend ncnn --out deploy
      bench export model.onnx --backend ascend --soc Ascend310B4
      bench export model.onnx --backend noe --calib calib.npy
    """
    from rich.console import Console

    from npubench.bench.export import export
    from npubench.reports.terminal.text import plain, print_footer

    options = take_options(keywords)
    exported, console = export(options=options, **keywords), Console()
    print_footer(console, exported.findings, exported.files)
    if exported.command:
        console.print(plain(f"\nNext, with the vendor's tools, in {exported.folder}:"), soft_wrap=True)
        console.print(plain(f"  {shlex.join(exported.command)}"), soft_wrap=True)
