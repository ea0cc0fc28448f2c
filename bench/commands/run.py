"""`bench run`."""

import json
import sys
from typing import Any

import click

from npubench.bench.gate_options import gate_options
from npubench.bench.suite_options import suite_options
from npubench.bench.workload_options import workload_options

_SHORTHANDS = {
    "ncnn": ("ncnn", "param"),
    "aipp": ("ascend", "insert_op_conf"),
    "soc": ("ascend", "soc_version"),
}


def _settings(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
    settings: dict[str, dict[str, str]] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        backend, _, key = name.strip().partition(".")
        if not (backend and key and equals):
            raise click.BadParameter(f"expected BACKEND.KEY=VALUE, got {text!r}")
        settings.setdefault(backend, {})[key.replace("-", "_")] = _typed(value.strip())
    return settings


def _typed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _limits(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    parts = (part.rpartition("=") for text in texts for part in text.split(","))
    return {backend.strip() or "all": number for backend, _, number in parts}


@click.command()
@click.option(
    "--backend",
    metavar="NAME[,NAME]",
    multiple=True,
    default=["all"],
    help="onnxruntime, ascend, noe, ncnn-cpu, ncnn-gpu, ncnn (both) or all (the default).",
)
@workload_options
@click.option(
    "--set",
    "options",
    metavar="BACKEND.KEY=VALUE",
    multiple=True,
    callback=_settings,
    help="A backend's setting; `bench backends --settings` lists them.",
)
@click.option("--ncnn", metavar="FILE.param", help="Check your own ncnn conversion (ncnn.param).")
@click.option("--aipp", metavar="FILE", help="An AIPP configuration (ascend.insert_op_conf).")
@click.option("--soc", metavar="NAME", help="The Ascend chip (ascend.soc_version).")
@click.option("--threads", type=int, metavar="N", help="Threads for each backend (default: one a core).")
@click.option(
    "--time-budget",
    type=float,
    metavar="SECONDS",
    default=0.5,
    help="Timed runs of each backend (default 0.5).",
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    default=300.0,
    help="Stop a backend whose one step takes longer (default 300).",
)
@click.option(
    "--max-samples",
    metavar="[BACKEND=]N",
    multiple=True,
    callback=_limits,
    help="Hold all backends, or a slow one, to the first N samples.",
)
@click.option("--out", metavar="DIR", help="Where results go (default: a new folder under bench-out/).")
@click.option("--save-outputs", is_flag=True, help="Write outputs/BACKEND.npz.")
@gate_options
@suite_options
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
def command(
    target: str | None,
    backend: tuple[str, ...],
    options: dict[str, dict[str, str]],
    out: str | None,
    baseline: str | None,
    policy: str | None,
    quiet: bool,
    **keywords: Any,
) -> None:
    """Measure a model's latency and accuracy on each backend.

    TARGET is an ONNX file, a cixbuild .cfg, a workload .toml or a name from `bench models`. Without one, a
    small built-in matting network runs.

    \b
    Examples:
      bench run --backend all
      bench run model.onnx --calib calib.npy --input eval.npy --backend noe,ascend
      bench run model.onnx --input eval.npy --baseline baseline.json
    """
    from npubench.bench.api import run
    from npubench.bench.gated_run import gate_for_run, report_gate
    from npubench.bench.settings import ALL, select_backends, split_names
    from npubench.reports.terminal import print_result

    for flag, (family, key) in _SHORTHANDS.items():
        if (value := keywords.pop(flag)) is not None:
            options.setdefault(family, {})[key] = value
    gate = gate_for_run(baseline, policy, out)
    result = run(
        target,
        backend=backend,
        options=options,
        out=out or True,
        progress=not quiet,
        command=["bench", *sys.argv[1:]],
        **keywords,
    )
    print_result(result)
    gate_code = report_gate(result, gate(result)) if gate else 0

    named = {member for name in split_names(backend) if name != ALL for member in select_backends(name)}
    for row in result.runs:
        if row.status in ("failed", "timeout") or (row.status != "ok" and row.backend in named):
            sys.exit(1)
    sys.exit(gate_code)
