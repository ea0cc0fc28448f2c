"""`bench backends`."""

import click

_PROBE_SECONDS = 60


@click.command()
@click.option("--settings", is_flag=True, help="Also list each backend's settings, with their defaults.")
def command(settings: bool) -> None:
    """List the backends, and what to install for any that cannot run.

    \b
    Example:
      bench backends --settings
    """
    import json
    from contextlib import ExitStack, closing

    from rich.console import Console

    from npubench.backends.registry import backend_names
    from npubench.bench.harness.lane import Lane
    from npubench.reports.terminal.text import plain, table

    listing = table("backend", "status", "latency", "device")
    defaults = table("setting", "default")
    with ExitStack() as stack:
        lanes = [stack.enter_context(closing(Lane(name, 1, _PROBE_SECONDS))) for name in backend_names()]
        for lane in lanes:
            with lane.attempt():
                lane.probe({})
            if (found := lane.description) is None:
                listing.add_row(*map(plain, (lane.backend, lane.status, "", lane.message)))
                continue
            row = (lane.backend, "available", found.latency_kind, found.facts.get("device", ""))
            listing.add_row(*map(plain, row))
            for key, value in found.options.items():
                defaults.add_row(plain(f"{lane.backend}.{key}"), plain(json.dumps(value)))
    console = Console()
    console.print(listing)
    if settings:
        console.print("", defaults)
