import shlex

import click
import pytest

from npubench.bench.cli.options.backend import backend_options
from npubench.findings import Finding
from npubench.reports.gate.judge import gate

from support.results import output, policy, result, run

OLD = {"fp16": False, "packed": False, "mode": "a b", "masks": None, "same": 1, "gone": 1}
NEW = {"fp16": True, "packed": True, "mode": "c", "masks": "x", "same": 1, "added": 1}


def notes(given, given_before):
    now = result(run(options=NEW, options_given=given))
    outcome = gate(now, result(run(options=OLD, options_given=given_before)))
    assert outcome.answer == "pass"
    return [note for note in outcome.notes if "--set" in note]


@pytest.mark.parametrize(
    ("given", "given_before", "cause"),
    [
        ([], [], "the defaults of noe changed since the baseline"),
        ([], None, "the defaults of noe changed since the baseline, unless its run set these itself"),
        ([], list(OLD), "noe takes defaults where the baseline's run had settings"),
        (list(NEW), [], "noe has other settings than in the baseline"),
    ],
)
def test_changed_settings_get_their_true_cause_and_options_that_undo_them(given, given_before, cause):
    (note,) = notes(given, given_before)
    assert note.startswith(f"net: {cause}: fp16, packed from false to true; mode from a b to c;")
    words = shlex.split(note[note.index("--set") :])
    command = click.command("run")(backend_options(lambda options: options))
    given = command.main(words, standalone_mode=False)
    assert given == {"noe": {key: OLD[key] for key in ("fp16", "packed", "mode", "masks")}}


def test_a_setting_that_the_user_gave_is_not_called_a_default():
    defaults, own = notes(["mode"], [])
    assert ("mode" in defaults, "mode" in own, "default" in own) == (False, True, False)


def test_other_threads_are_named_where_a_time_is_gated():
    now, before = result(run("ncnn-cpu", runtime={"threads": 8})), result(run("ncnn-cpu"))
    assert not any("threads" in note for note in gate(now, before).notes)
    assert (
        "--threads 8, and the baseline with 2" in gate(now, before, policy({"max_latency_ms": 9})).notes[-1]
    )


BROKEN = {
    "verdict": "broken",
    "outputs": [output(sqnr_db=3)],
    "findings": [Finding("large-error", "", "error")],
}


@pytest.mark.parametrize("row", [BROKEN, {"verdict": "degraded"}, {"status": "failed"}])
def test_a_row_is_excused_only_if_its_backend_is_newer_than_the_baseline(row):
    now = result(run(), run("ncnn-arm", **row))
    outcome = gate(now, result(run(), environment={"backends": ["noe"]}))
    assert (outcome.answer, "from before ncnn-arm existed" in outcome.notes[-1]) == ("pass", True)
    assert ("ncnn-arm" in outcome.headline) == (row != {"verdict": "degraded"})
    assert gate(now, result(run(), environment={"backends": ["noe", "ncnn-arm"]})).answer == "fail"


@pytest.mark.parametrize(
    ("rule", "answer"),
    [({"min_sqnr_db": 20}, "fail"), ({"min_sqnr_db": 10}, "pass"), ({"max_sqnr_drop_db": 0}, "pass")],
)
def test_a_policy_s_floors_hold_for_a_newer_backend(rule, answer):
    now = result(run(), run("ncnn-arm", verdict="degraded", outputs=[output(sqnr_db=15)]))
    assert gate(now, result(run(), environment={"backends": ["noe"]}), policy(rule)).answer == answer
