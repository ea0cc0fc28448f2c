"""estimate.json on a terminal."""

from collections import defaultdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from npubench.findings import Finding
from npubench.reports.formatting import count, duration, size, three_digits
from npubench.reports.schemas.estimate import EstimateRecord
from npubench.reports.terminal.text import plain, print_footer, table


def print_estimate(estimate: EstimateRecord, top: int) -> None:
    """Print the totals, and the `top` slowest layers."""
    console = Console(highlight=False)
    device = estimate.device + (f" with {count(estimate.threads, 'thread')}" if estimate.threads else "")
    headline = plain(f"{estimate.workload} on {device}: {duration(estimate.ms)}", "bold")
    span = f", likely {duration(estimate.low_ms)} to {duration(estimate.high_ms)} (estimated)"
    console.print(Text.assemble(headline, span))
    console.print(
        f"{_macs(estimate.macs)} MACs, {size(estimate.weight_bytes)} of weights, "
        f"{size(estimate.peak_activation_bytes)} of activations at the peak, "
        f"{size(estimate.ddr_bytes)} of DDR traffic"
    )
    shares = defaultdict[str, float](float)
    for layer in estimate.layers:
        shares[layer.bound] += layer.ms / estimate.ms
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    bounds = ", ".join(f"{bound} {share:.0%}" for bound, share in ranked if share >= 0.005)
    console.print(f"Time by what bounds each layer: {bounds}")
    if top:
        console.print()
        console.print(_slowest(estimate, top))
    files = [estimate.folder / estimate.FILE] if estimate.folder else []
    print_footer(console, [Finding("caveat", caveat) for caveat in estimate.caveats], files)


def _slowest(estimate: EstimateRecord, top: int) -> Table:
    numbers = ("ms", "share", "MACs", "DDR")
    rows = table("layer", "operator", "type", "bound", *numbers, right=numbers)
    for column in rows.columns[2:4]:
        column.no_wrap = True
    for layer in sorted(estimate.layers, key=lambda layer: -layer.ms)[:top]:
        rows.add_row(
            *map(plain, (layer.name, layer.op, layer.precision, layer.bound)),
            three_digits(layer.ms),
            f"{layer.ms / estimate.ms:.0%}",
            _macs(layer.macs) if layer.macs else "",
            size(layer.ddr_bytes) if layer.ddr_bytes else "",
        )
    return rows


def _macs(macs: int) -> str:
    for unit, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if macs >= scale:
            return f"{three_digits(macs / scale)} {unit}"
    return str(macs)
