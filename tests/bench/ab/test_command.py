import json

import pytest
from click.testing import CliRunner

from npubench.bench.cli import main
from npubench.bench.workers.timing import Turn

pytestmark = pytest.mark.usefixtures("fake_backends")


@pytest.fixture
def ab(doubling_model, tmp_path, monkeypatch):
    """Real workers, whose turns report the `bias` of their workload as milliseconds."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "npubench.bench.ab.api._Contender.take_turn",
        lambda self, seconds: Turn([self.lane.description.options["bias"]], {}, 0.0),
    )

    def invoke(new, *arguments):
        for name, settings in (("old", "bias = 10"), ("new", new)):
            (tmp_path / f"{name}.toml").write_text(
                f"model = '{doubling_model}'\n[backends.checker]\n{settings}"
            )
        command = ["ab", "old.toml", "new.toml", "--backend", "checker", "--out", "out", *arguments]
        return CliRunner().invoke(main, command, catch_exceptions=False)

    return invoke


@pytest.mark.parametrize(("limit", "code", "answer"), [("5", 1, "fail"), ("12", 0, "pass")])
def test_the_answer_is_printed_saved_and_the_exit_code(ab, limit, code, answer, tmp_path):
    done = ab("bias = 11", "--max-slowdown", limit)
    assert done.exit_code == code
    assert f"{answer.upper()}: the change of +10.0 %" in done.stdout
    saved = json.loads((tmp_path / "out" / "ab.json").read_text())
    assert (saved["answer"], saved["interval"], saved["new"]["median_ms"]) == (answer, [1.1, 1.1], 11)
    assert [finding["code"] for finding in saved["findings"]] == ["settings-differ"]


def test_inconclusive_is_exit_code_3(ab, monkeypatch):
    monkeypatch.setattr("npubench.bench.ab.api._Contender.take_turn", lambda *_: Turn([5], {}, 0.0, 5))
    monkeypatch.setattr("npubench.bench.ab.pairs._PAIR_SECONDS", 0)
    done = ab("bias = 10", "--time-budget", "0.001")
    assert (done.exit_code, "8 of 8 pairs had to wait" in done.stdout) == (3, True)


def test_a_crash_names_its_side_and_never_passes(ab):
    done = ab("fault = 'crash'")
    assert (done.exit_code, "could not run NEW (new)" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--max-slowdown", "nan"], "--max-slowdown cannot be nan"),
        (["--max-slowdown", "-1"], "0 or more"),
        (["--backend", "ncnn"], "one backend"),
        (["--backend", "fake-a"], "is a simulator"),
        (["--input", "absent.npy"], "absent.npy"),
    ],
)
def test_bad_input_is_exit_code_2(ab, arguments, cause, tmp_path):
    done = ab("", *arguments)
    assert (done.exit_code, cause in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
