"""What `bench quantize` prints."""

from rich.console import Console

from npubench.bench.quantize import Quantized
from npubench.reports.text import notices, plain, table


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
    if result.findings:
        console.print()
        console.print(notices((finding.severity, "", finding.message) for finding in result.findings))
    console.print()
    for path in result.files:
        console.print(plain(f"Wrote {path}"), soft_wrap=True)
