"""What `bench quantize` prints."""

from rich.console import Console

from npubench.bench.quantize import Quantized
from npubench.reports.terminal.text import plain, print_footer, table


def print_quantized(result: Quantized) -> None:
    console = Console()
    rows = table("", "tensor", "[scale, zp, dtype]", "cosine", "MSE", right=("cosine", "MSE"))
    for side, ports in (("in", result.inputs), ("out", result.outputs)):
        for port in ports:
            stored, measured = (
                f"[{port.scale:.8g}, {port.zero}, {port.buffer_dtype.upper()}]",
                result.accuracy[port.name],
            )
            rows.add_row(
                side, plain(port.name), plain(stored), f"{measured.cosine:.6f}", f"{measured.mse:.3e}"
            )
    rows.columns[2].header = plain(rows.columns[2].header)
    console.print(rows)
    samples = max(measured.samples for measured in result.accuracy.values())
    hint = f"{samples:,} samples" if samples > 1 else "--input DATA scores more"
    console.print(plain(f"Scored on {result.scored_on} ({hint})."))
    print_footer(console, result.findings, result.files)
