"""Running `bench` in this process."""

from click.testing import CliRunner

from npubench.bench.cli import main


def bench(*words, **settings):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **settings)
