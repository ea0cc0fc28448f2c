"""Families of backends, and a runner on another machine."""

import shutil
from contextlib import closing

import numpy as np
import pytest

import npubench
from npubench.bench.harness.cache import ArtifactCache
from npubench.bench.harness.lane import Lane
from npubench.bench.settings import merge_options, select_backends
from npubench.bench.workers.local import LocalTransport
from npubench.models.loading import load_model

from support import plugin
from support.graphs import Samples


@pytest.fixture(scope="module", autouse=True)
def _acme(tmp_path_factory):
    with plugin.installed(tmp_path_factory.mktemp("acme"), plugin.ACME):
        yield


def test_a_name_that_is_also_a_family_selects_one_row_and_sets_all():
    assert select_backends("acme") == ["acme"]
    merged = merge_options({"acme-int8": {"chip": "A3"}, "acme": {"chip": "A2"}})
    assert merged == {"acme": {"chip": "A2"}, "acme-board": {"chip": "A2"}, "acme-int8": {"chip": "A3"}}


def test_adapt_is_offered_only_the_family_s_artifacts_of_its_own_format(doubling_model):
    backends = "onnxruntime,acme-int8,acme,acme-board"
    runs = npubench.run(doubling_model, backend=backends, time_budget=0.001, threads=1).runs
    assert [run.artifact.get("built_by") for run in runs] == [None, "acme-int8", "acme", "acme"]


def test_a_model_compiles_here_and_runs_through_another_transport(doubling_model, tmp_path, monkeypatch):
    calls = []

    class Board(LocalTransport):
        def start(self, backend):
            monkeypatch.setenv("ACME_BOARD", "1")
            super().start(backend)

        def cores(self):
            return 7

        def put(self, folder):
            # Moving proves that the runner reads nothing under the harness's own path.
            return shutil.move(folder, tmp_path / "board")

        def call(self, name, *rest):
            calls.append(name)
            return super().call(name, *rest)

    x = np.ones((1, 3, 8, 8), np.float32)
    with ArtifactCache() as cache, closing(Lane("acme-board", None, 60, runner=Board)) as lane:
        lane.probe({})
        assert (lane.description.latency_kind, lane.description.hides_overflow) == ("simulator", True)
        lane.compile(load_model(doubling_model), Samples([]), cache)
        lane.renew()
        lane.ready()
        lane.load()
        np.testing.assert_array_equal(lane.run({"x": x})["y"], 2 * x)
    assert (lane.description.latency_kind, lane.description.hides_overflow) == ("measured", False)
    assert lane.description.facts["threads"] == 7
    assert calls == ["probe", "load", "timed_run"]
