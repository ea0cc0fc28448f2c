"""From the float model's answers, through their signature, to the gate."""

from types import SimpleNamespace

import numpy as np
import pytest

from npubench.bench.harness.evaluation import Signer
from npubench.errors import InputError
from npubench.reports.gate.judge import gate
from npubench.reports.result import Result

from support.results import policy, result, run

RNG = np.random.default_rng(0)
SCORES = RNG.normal(size=(8, 1, 10))
IMAGES = RNG.random((3, 1, 3, 20, 127))
# Boxes in pixels, then sparse scores.
HEAD = np.concatenate([320 * RNG.random((4, 1, 4, 200)), RNG.random((4, 1, 6, 200)) ** 50], axis=2)
IDS = RNG.integers(500, 1000, (40, 1))


def signed(answers, digest, static=True, labelled=False, **fields):
    specs = {"y": SimpleNamespace(shape=answers[0].shape)} if static else {}
    model = SimpleNamespace(graph=SimpleNamespace(outputs=["y"], specs=specs))
    signer = Signer(SimpleNamespace(model=model, reference=model, state={}))
    for answer in answers:
        signer.add({"y": answer})
    signatures = [each.model_copy(update={"labelled": labelled}) for each in signer.signatures()]
    record = result(run(signatures=signatures, **fields))
    record.workloads[0].reference.digest = digest
    return Result.model_validate_json(record.to_json())


def judged(before, after, *rules, **fields):
    return gate(signed(after, "new", **fields), signed(before, "old", **fields), policy(*rules))


def change(outcome):
    (check,) = (it for it in outcome.checks if it.what == "float model's change")
    return float(check.value.rstrip("%")) / 100


def noisy(answers, share):
    return answers * (1 + share * np.random.default_rng(1).normal(size=answers.shape))


MANY = RNG.normal(size=(1000, 1, 2))
MASKED = np.where(np.arange(4) < 3, SCORES[..., :4], -3e38).astype(np.float32)
RUINED = {
    "zero": (SCORES, 0 * SCORES),
    "from zero": (0 * SCORES, SCORES),
    "shifted classes": (SCORES, np.roll(SCORES, 1, -1)),
    "shifted under a large bias": (SCORES + 100, np.roll(SCORES, 1, -1) + 100),
    "constant under a large bias": (SCORES + 100, 0 * SCORES + 100),
    "shifted in one sample": (SCORES[:1], np.roll(SCORES[:1], 1, -1)),
    "swapped in many samples": (MANY, MANY[..., ::-1]),
    "late samples only": (MANY, np.concatenate([MANY[:500], 0 * MANY[500:]])),
    "a frame late": (IMAGES, np.roll(IMAGES, 1, 0)),
    "shifted beside a mask": (MASKED, MASKED[..., [1, 2, 0, 3]]),
    "flags": (SCORES > 0, SCORES < 0),
    "halved": (SCORES, SCORES / 2),
    "grown by half": (SCORES, SCORES * 1.5),
    "negated scalars": (SCORES[:, 0, 0], -SCORES[:, 0, 0]),
    "swapped channels": (IMAGES, IMAGES[:, :, ::-1]),
    "scores shifted beside boxes": (HEAD, HEAD[:, :, [0, 1, 2, 3, 9, 4, 5, 6, 7, 8]]),
    "scores lost beside boxes": (HEAD, HEAD * (np.arange(10) < 4)[:, None]),
    "ids off by one": (IDS, IDS + 1),
    "a lone id": (IDS[:1], IDS[:1] + 1),
}


@pytest.mark.parametrize("case", RUINED)
def test_a_ruined_float_model_fails(case):
    (check,) = judged(*RUINED[case]).problems
    assert (check.answer, check.subject, check.what) == ("fail", "net, y", "float model's change")
    assert all(step in check.advice for step in ("--labels", "max_float_change", "renew"))


@pytest.mark.parametrize("answers", [SCORES, IMAGES, HEAD, MANY, 0 * SCORES], ids=lambda it: str(it.shape))
@pytest.mark.parametrize("share", [0, 1e-6, 0.02])
def test_rounding_and_small_changes_pass(answers, share):
    assert judged(answers, noisy(answers, share)).answer == "pass"


def test_rounding_passes_where_the_samples_hardly_differ():
    alike = 1 + 1e-7 * SCORES
    assert judged(alike, noisy(alike, 1e-6)).answer == "pass"


def test_an_added_axis_and_a_mask_change_nothing():
    masked = np.where(HEAD > 300, -np.inf, HEAD)
    assert change(judged(masked, masked[:, 0])) == 0


@pytest.mark.parametrize("shape", [(150, 1, 1), (50, 1, 10), (2, 1, 5000)])
def test_the_change_is_the_true_one_to_about_a_tenth(shape):
    draws = np.random.default_rng(0).normal(size=(12, 2, *shape))
    errors = [change(judged(before, before + 0.2 * noise)) / 0.2 - 1 for before, noise in draws]
    assert np.sqrt(np.mean(np.square(errors))) < 0.15


def test_of_ids_it_is_the_share_that_differ_and_bytes_are_numbers():
    after = np.where(np.arange(40)[:, None] < 8, 0, IDS)
    assert change(judged(IDS, after)) == pytest.approx(0.2, abs=0.1)
    pixels = (250 * IMAGES).astype(np.uint8)
    assert change(judged(pixels, pixels + 1)) < 0.02


def test_detections_may_come_in_any_order_but_not_vanish():
    found = [100 * RNG.random((count, 6)) for count in (20, 0, 31)]
    assert judged(found, [it[:0:-1] for it in found], static=False).answer == "pass"
    assert judged(found, [it[:0] for it in found], static=False).answer == "fail"


def detections(count):
    return np.c_[640 * RNG.random((count, 4)), RNG.random(count), RNG.choice([0, 0, 0, 2, 56], count)]


@pytest.mark.parametrize("counts", [(1,), (1, 3, 0), (20, 5, 31)], ids=str)
@pytest.mark.parametrize(
    "layout",
    [lambda it: it, lambda it: it[None], lambda it: it[:, 5].astype(int), lambda it: it[None, :, 5]],
    ids=["rows", "batch", "own output", "own float output"],
)
def test_shifted_classes_fail_after_nms_and_moved_boxes_pass(counts, layout):
    found = [detections(count) for count in counts]

    def after(edit):
        return judged([layout(it) for it in found], [layout(edit(it)) for it in found], static=False)

    assert after(lambda it: np.add(it, [0, 0, 0, 0, 0, 1])).answer == "fail"
    assert after(lambda it: np.add(it[::-1], [0.3, 0.3, 0.3, 0.3, 0.001, 0])).answer == "pass"


def test_the_signature_is_the_same_everywhere_and_in_every_release():
    (it,) = signed(np.arange(1.0, 13).reshape(2, 1, 2, 3), "").runs[0].signatures
    assert it.values.startswith("1 2 -3 -4 -5 -6 7 8 9 10 -11 12 0 ")
    # The samples differ by 6, which is 6 / sqrt(2) about their mean. The first channel's norm is sqrt(14).
    assert it.variation.startswith("0 0 0 0 0 0 4.24 4.24 4.24 4.24 -4.24 4.24 0 ")
    assert it.channels.startswith("0.267 0.535 -0.802 -0.456 -0.57 -0.684 0.503 ")


@pytest.mark.parametrize(
    ("rule", "answer"),
    [
        ({"max_float_change": False}, "pass"),
        ({"max_float_change": 0.6, "output": "y"}, "pass"),
        ({"max_float_change": 0.45}, "fail"),
        ({"max_float_change": False, "workload": "other"}, "fail"),
        ({"min_cosine": 0.9}, "fail"),
    ],
)
def test_a_policy_may_vouch(rule, answer):
    assert judged(SCORES, SCORES / 2, rule).answer == answer


def test_the_limit_needs_a_baseline():
    with pytest.raises(InputError, match="from a baseline"):
        policy({"max_float_change": 0.1}).require_absolute()


@pytest.mark.parametrize(
    ("fields", "rules", "answer"),
    [
        ({}, [], "pass"),
        ({}, [{"max_float_change": 0.4}], "fail"),
        ({"labelled": False}, [], "fail"),
    ],
)
def test_labels_vouch_if_they_fit_the_output_and_no_rule_says_otherwise(fields, rules, answer):
    outcome = judged(SCORES, 3 * SCORES, *rules, **{"labelled": True} | fields)
    assert outcome.answer == answer
    assert any("changed by 200" in note for note in outcome.notes) == (answer == "pass")


def test_one_file_with_random_answers_passes_unless_its_state_is_fed_otherwise():
    now, before = signed(SCORES, "same"), signed(-SCORES, "same")
    assert gate(now, before).answer == "pass"
    before.workloads[0].state = {"h": "h_out"}
    assert gate(now, before).answer == "fail"


def test_a_baseline_without_a_signature_passes_and_says_so_unless_a_rule_asks():
    now, before = signed(SCORES, "new"), result(run())
    outcome = gate(now, before)
    assert (outcome.answer, "cannot check" in " ".join(outcome.notes)) == ("pass", True)
    assert gate(now, before, policy({"max_float_change": 0.1})).answer == "fail"
