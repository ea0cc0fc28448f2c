import numpy as np
import pytest

from npubench.models.builder import GraphBuilder
from npubench.quant.tuning.scoring import Goal, score
from npubench.quant.tuning.trials import Budget, Trials


def split(states):
    builder = GraphBuilder()
    graph = builder.finish([builder.add("Add", builder.input("x", (1,)), builder.input("h", (1,)))])
    samples = [{"x": np.float32([index]), "h": np.float32([1])} for index in range(10)]
    trials = Trials(graph, samples, states, 1, Budget(1), lambda *_: None)
    return [[(x["x"].item(), x["h"].item()) for x in part] for part in (trials.fitting, trials.judging)]


def test_every_fifth_sample_is_set_aside():
    fitting, judging = split(states=())
    assert judging == [(9, 1), (4, 1)]
    assert [x for x, _ in fitting] == [0, 1, 2, 3, 5, 6, 7, 8]


def test_a_sequence_sets_its_end_aside_and_starts_cold_too():
    fitting, judging = split(states=["h"])
    assert judging == [(8, 1), (9, 1), (9, 0)]
    assert fitting == [*((x, 1) for x in range(8)), (0, 0), (5, 0)]


@pytest.mark.parametrize("goal", [Goal(min_cosine=0), Goal(max_mse=1e9), Goal(min_agreement=0.5)])
def test_nan_meets_no_goal(goal):
    wanted = [{"y": np.float32([[2, 1]])}]
    assert goal.excess(score(wanted, wanted, ["y"])) <= 1
    assert goal.excess(score(wanted, [{"y": np.float32([[np.nan, 1]])}], ["y"])) > 1
