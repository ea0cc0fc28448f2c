"""Reduce ncnn's benchmark folder to the two tables from which its devices are fitted.

python scripts/cost_model/ncnn_tables.py NCNN/benchmark
"""

import csv
import re
import sys
from pathlib import Path

import ncnn

from npubench.backends.ncnn.session import blob_shapes
from npubench.quant.cost.ncnn.benchmarks import TABLE, parse_runs
from npubench.quant.cost.ncnn.layers import FREE, NcnnWork, layer_work
from npubench.quant.targets.ncnn.param import parse_layers

# No board that is estimated has more cores.
_MOST_THREADS = 12
TIMINGS = Path(__file__).with_name("ncnn_timings.csv")
#: The board that each section of the README times, by words of its heading.
SECTIONS = {
    "Radxa Orion O6": "OrionO6",
    "Raspberry Pi 4 Model B": "RaspberryPi4",
    "Raspberry Pi 5 Broadcom BCM2712, Cortex-A76": "RaspberryPi5",
    "Raspberry Pi 5 Broadcom BCM2712, VideoCore": "RaspberryPi5",
    "Rockchip RK3588 (Cortex-A76": "RK3588-Android",
    "Rockchip RK3588 (Quad Core": "RK3588",
    "OrangePi5, Rockchip": "RK3588",
    "OrangePi5 Plus": "RK3588",
    "Station P2": "RK3568",
    "Rock3A": "RK3568",
    "NVIDIA Jetson AGX Orin (Cortex-A78AE 2.2": "JetsonAGXOrin",
    "NVIDIA Jetson AGX Xavier": "JetsonAGXXavier",
    "Phytium FT-2000+/64": "FT-2000",
    "HUAWEI KunPeng 920 2251K": "Kunpeng-2251K",
    "HUAWEI KunPeng 920 3211K": "Kunpeng-3211K",
    "HUAWEI Kunpeng 920 7260": "Kunpeng-7260",
    "Microsoft Azure Standard D64ps v6": "Cobalt100",
}


def model_works(param: Path, side: int) -> list[NcnnWork]:
    lines = param.read_text().splitlines()
    # nanodet_m has a line more than it announces, which ncnn never reads.
    layers, net = parse_layers("\n".join(lines[: 2 + int(lines[1].split()[0])])), ncnn.Net()
    net.opt.num_threads = 1
    net.load_param(str(param))
    net.load_model(ncnn.DataReaderFromEmpty())
    image = ncnn.Mat(side, side, 3)
    image.fill(0.01)
    with net.create_extractor() as extractor:
        extractor.input(net.input_names()[0], image)
        shapes = blob_shapes(extractor, layers)
    return [layer_work(layer, shapes) for layer in layers if layer.type not in FREE]


def write_works(folder: Path) -> None:
    sides = re.findall(
        r'^ +benchmark\("(.+)", ncnn::Mat\((\d+),', (folder / "benchncnn.cpp").read_text(), re.M
    )
    with TABLE.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["model", *NcnnWork._fields])
        for name, side in sides:
            for work in model_works(folder / "models" / f"{name}.param", int(side)):
                table.writerow(
                    [name, *("" if x == usual else x for x, usual in zip(work, NcnnWork(""), strict=True))]
                )


def write_timings(folder: Path) -> None:
    rows = []
    for section in (folder / "README.md").read_text().split("\n### "):
        for heading, board in SECTIONS.items():
            if section.startswith(heading):
                for run in parse_runs(section, heading)[0]:
                    if run.threads > _MOST_THREADS:
                        continue
                    unit = "GPU" if run.gpu else "CPU"
                    rows.append(
                        {"board": board, "unit": unit, "threads": run.threads, "section": heading, **run.ms}
                    )
    with TIMINGS.open("w", newline="") as file:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        table = csv.DictWriter(file, columns, lineterminator="\n")
        table.writeheader()
        table.writerows(rows)


if __name__ == "__main__":
    write_works(Path(sys.argv[1]))
    write_timings(Path(sys.argv[1]))
