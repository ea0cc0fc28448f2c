"""`bench analyze` on ResNet-18 with 64 samples beside ONNX Runtime's tools, whole process.

python benchmarks/analysing.py FIXTURES [--only layers|effects]

Both sides start from the float model, so both times include quantizing. qdq_loss_debug needs about 7 GB.
"""

from measuring import BENCH, parser, processes_in_turn, script


def beside_peer(peer, jobs, fixtures, repeats):
    model, data = fixtures / "resnet18.onnx", fixtures / "calib64.npy"
    theirs = [*script(f"peer_{peer}"), model, data, *["int8.onnx"] * (peer == "quantize_static")]
    ours = [[*BENCH, "analyze", model, "--backend", "noe", "--calib", data, *flags] for flags in jobs]
    figures = processes_in_turn([theirs, *ours], repeats)
    names = [peer, *(" ".join(["bench analyze", *flags]) for flags in jobs)]
    for name, (seconds, mb) in zip(names, figures, strict=True):
        print(f"{name:40}{seconds:7.2f} s{mb:6.0f} MB{seconds / figures[0][0]:7.2f}x", flush=True)


def layers(fixtures, repeats):
    beside_peer("qdq_loss_debug", [["--no-effects", "--no-sweep"]], fixtures, repeats)


def effects(fixtures, repeats):
    beside_peer("quantize_static", [["--no-sweep"], []], fixtures, repeats)


if __name__ == "__main__":
    measurements = {function.__name__: function for function in (layers, effects)}
    arguments = parser(__doc__)
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument("--only", choices=measurements)
    options = arguments.parse_args()
    for name, measure in measurements.items():
        if options.only in (None, name):
            measure(options.fixtures, options.repeats)
