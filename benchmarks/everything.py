"""Every benchmark, section by section. Without names, all but the long ones run.

python benchmarks/everything.py FIXTURES [SECTION ...]

FIXTURES holds the classifiers and data that have targets. Each other NAME.onnx there with a NAME.npy or
NAME.npz joins ResNet-50, a graph of 5,000 nodes and a 1080p filter as a model that nothing was tuned to.
"""

import subprocess
from time import perf_counter

from measuring import parser, script

# A script of this folder with its arguments.
SECTIONS = {
    "target-quantize": "quantizing FIXTURES --repeats=3",
    "target-memory": "quantizing FIXTURES --memory",
    "target-inference": "inference FIXTURES",
    "target-overhead": "harness_overhead",
    "target-layers": "analysing FIXTURES --only=layers",
    "target-effects": "analysing FIXTURES --only=effects",
    "target-atc": "atc",
    "target-estimate": "estimating",
    "target-report": "reporting",
    "inference": "inference FIXTURES --unseen --seconds=3",
    "run-onnxruntime": "features FIXTURES run-onnxruntime",
    "run-noe": "features FIXTURES run-noe",
    "run-ascend": "features FIXTURES run-ascend",
    "run-ncnn": "features FIXTURES run-ncnn-cpu",
    "python": "features FIXTURES python",
    "pytest": "features FIXTURES pytest",
    "quantize": "features FIXTURES quantize",
    "layers": "features FIXTURES layers --skip chain5000",
    "effects": "features FIXTURES effects --skip chain5000 1080p",
    "analyze": "features FIXTURES analyze --skip chain5000 1080p resnet50",
    "analyze-large": "features FIXTURES analyze --only 1080p resnet50",
    "analyze-ascend": "features FIXTURES analyze-ascend --skip chain5000 1080p",
    "compare": "features FIXTURES compare",
    "estimate": "features FIXTURES estimate",
    "gate": "features FIXTURES gate report",
    "ab": "features FIXTURES ab",
    "atc": "features FIXTURES atc msame",
    "exec": "features FIXTURES acl libnoe",
    "nodes": "growth nodes --only run-noe run-ascend run-ncnn-cpu quantize",
    "nodes-layers": "growth nodes --only layers",
    "nodes-effects": "growth nodes --only effects",
    "samples": "growth samples",
    "preparing": "preparing",
}
LONG_SECTIONS = {
    "analyze-deep": "features FIXTURES analyze analyze-ascend --only chain5000",
    "tune": "features FIXTURES tune --skip chain5000",
    "target-tune": "tuning FIXTURES",
    "target-ab": "latency_gate",
}


def main():
    every = SECTIONS | LONG_SECTIONS
    arguments = parser(__doc__ + "\n" + "\n".join(f"  {name:18}{line}" for name, line in every.items()))
    arguments.add_argument("sections", nargs="*", metavar="SECTION")
    options = arguments.parse_args()
    if unknown := set(options.sections) - set(every):
        arguments.error(f"no section is called {', '.join(sorted(unknown))}; --help lists them")
    failed = []
    for section in options.sections or SECTIONS:
        print(f"## {section}", flush=True)
        (name, *words), start = every[section].split(), perf_counter()
        if subprocess.call([*script(name), *(options.fixtures if x == "FIXTURES" else x for x in words)]):
            failed.append(section)
        print(f"({perf_counter() - start:.0f} s)\n", flush=True)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
