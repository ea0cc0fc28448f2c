"""`bench exec`."""

import click

from npubench.reports.formatting import visible


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--strict", is_flag=True, help="Exit with 1 if there was any leak or misuse.")
@click.option("--soc", metavar="NAME", help="The Ascend chip. Default: that of the first model loaded.")
@click.option("--devices", type=click.IntRange(1, 64), default=4, show_default=True, help="How many chips.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(strict: bool, soc: str | None, devices: int, script: str, args: tuple[str, ...]) -> None:
    """Run a pyACL or libnoe program without the chip.

    The simulated acl, libnoe and NOE_Engine are importable. At exit, leaks and misuse are listed with the
    program's file and line. All that follows SCRIPT goes to the program.

    \b
    Example:
      bench exec --strict app.py model.om photo.jpg
    """
    from npubench.bench.vendor_tools.programs.script import run_script
    from npubench.bench.vendor_tools.programs.simulators import Simulators

    with Simulators(soc, devices, script) as simulators:
        code = run_script(script, args)
    problems = simulators.problems()
    if problems:
        click.echo(f"\nLeaks and misuse ({len(problems)}):", err=True)
        click.echo(visible("\n".join(problems)), err=True)
    raise click.exceptions.Exit(code or int(strict and bool(problems)))
