"""What `bench quantize` prints."""

from rich.console import Console

from npubench.reports.schemas.quantization import QuantizedModel
from npubench.reports.terminal.text import plain, print_footer, table


def print_quantized(model: QuantizedModel) -> None:
    """Print each input's and output's format and accuracy, then the findings and files."""
    console = Console()
    rows = table("", "tensor", "[scale, zp, dtype]", "cosine", "MSE", right=("cosine", "MSE"))
    for side, name, tensor in model.buffers:
        accuracy = (f"{tensor.cosine:.6f}", f"{tensor.mse:.3e}") if model.samples else ()
        rows.add_row(
            side, plain(name), plain(f"[{tensor.scale:.8g}, {tensor.zp}, {tensor.dtype}]"), *accuracy
        )
    rows.columns[2].header = plain(rows.columns[2].header)
    console.print(rows)
    if model.samples:
        hint = f"{model.samples:,} samples" if model.samples > 1 else "--input DATA scores more"
        console.print(plain(f"Scored on {model.scored_on} ({hint})."))
    else:
        console.print(plain("Not scored: only the backend runs these integers. `bench run` scores them."))
    print_footer(console, model.findings, model.files)
