"""`bench gate`."""

import sys

import click

from npubench.bench.cli.options.common import gate_options


@click.command()
@click.argument("result")
@gate_options
def command(result: str, baseline: str | None, policy: str | None) -> None:
    """Pass or fail a saved result, by a baseline, a policy or both.

    RESULT is a result.json or its folder. Without a policy, default tolerances guard accuracy. The exit code
    is 0 for pass, 1 for fail, 2 for bad input and 3 for inconclusive.

    \b
    Examples:
      bench gate new/result.json --baseline baseline.json
      bench gate new --baseline baseline.json --policy gate.toml
    """
    from npubench.reports.gate.judge import load_gate
    from npubench.reports.gate.terminal import print_outcome
    from npubench.reports.loading import load_result

    outcome = load_gate(baseline, policy)(load_result(result))
    print_outcome(outcome)
    sys.exit(outcome.exit_code)
