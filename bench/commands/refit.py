"""`bench refit`."""

from pathlib import Path
from typing import Any

import click

from npubench.bench.options.backend import backend_options, take_options


@click.command()
@click.argument("timings", nargs=-1, required=True)
@click.option("--device", metavar="NAME|FILE", required=True, help="The device that the fit starts from.")
@backend_options
@click.option("--out", metavar="FILE.json", required=True, help="The device file to write.")
def command(timings: tuple[str, ...], device: str, out: str, **keywords: Any) -> None:
    """Fit a device's cost model to timings from your own board.

    TIMINGS is a CSV with the columns model and ms (or fps), or an ais_bench summary as MODEL=SUMMARY. Use the
    file with `bench estimate --device FILE`, or `bench run --set ascend.device_file=FILE` (or noe.).

    \b
    Examples:
      bench refit timings.csv --device Ascend310B4 --out my-board.json
      bench refit yolo.onnx=out/yolo_summary.json --device Ascend310B4 --out my-board.json
    """
    from npubench.bench.estimates.refitting import refit

    refit(device, timings, take_options(keywords), Path(out).expanduser())
