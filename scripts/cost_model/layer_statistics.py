"""Reduce the exported models to layers.csv, from which the devices are fitted.

python scripts/cost_model/layer_statistics.py FOLDER
"""

import csv
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from npubench.models.graph import Graph
from npubench.models.loading import load_model
from npubench.quant.cost.layers import Work, kernels

TABLE = Path(__file__).with_name("layers.csv")


def write_works(graphs: Iterable[tuple[str, Graph]]) -> None:
    """Equal layers of a model share a row."""
    with TABLE.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["model", "count", *Work._fields])
        for name, graph in graphs:
            counts = Counter(kernel.work for kernel in kernels(graph))
            table.writerows([name, count, *work] for work, count in counts.items())


def read_works() -> dict[str, list[Work]]:
    works = defaultdict(list)
    with TABLE.open(newline="") as file:
        for name, count, op, *numbers in list(csv.reader(file))[1:]:
            works[name] += [Work(op, *map(int, numbers))] * int(count)
    return dict(works)


if __name__ == "__main__":
    write_works((path.stem, load_model(path).graph) for path in sorted(Path(sys.argv[1]).glob("*.onnx")))
