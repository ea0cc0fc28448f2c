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
    from npubench.bench.reporting import gate
    from npubench.reports.terminal.gate import print_outcome

    outcome = gate(result, baseline=baseline, policy=policy)
    print_outcome(outcome)
    sys.exit(outcome.exit_code)
