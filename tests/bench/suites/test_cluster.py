"""A scheduler and two worker processes, all on 127.0.0.1."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import npubench
from npubench.bench.cli import main
from npubench.errors import InputError

from support.waiting import wait_until

distributed = pytest.importorskip("distributed", reason="needs the extra `cluster`")

WORKER = """
import asyncio, sys
from distributed import Worker

async def main():
    async with Worker(sys.argv[1], host="127.0.0.1", dashboard_address="127.0.0.1:0", dashboard=False,
    nthreads=2, local_directory=sys.argv[2], port=int(sys.argv[3])) as worker: await worker.finished()

asyncio.run(main())
"""
SUITE = """
backends = ["onnxruntime", "fake-a"]
[[workloads]]
model = "double.onnx"
input = "x.npy"
labels = "x.npy"
task = "picture"
[settings]
time_budget = 0.005
threads = 1
fake-a.bias = [0.1, 0.2]
fake-a.table = "table.txt"
"""


def bare_scheduler():
    return distributed.LocalCluster(
        n_workers=0,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


@pytest.fixture(scope="module")
def cluster(fake_backends, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    path = os.pathsep.join(map(str, (fake_backends, Path(__file__).parents[2], *sys.path)))
    with ExitStack() as held:
        scheduler = held.enter_context(bare_scheduler())
        scheduler.processes_by_pid = {}

        def start_worker(name, port=0):
            command = [sys.executable, "-c", WORKER, scheduler.scheduler_address, folder / name, str(port)]
            environment = os.environ | {
                "PYTHONPATH": path,
                "NPUBENCH_CACHE_DIR": str(folder / name / "cache"),
            }
            process = held.enter_context(
                subprocess.Popen(command, env=environment, cwd=folder, stderr=subprocess.DEVNULL)
            )
            held.callback(process.kill)
            scheduler.processes_by_pid[process.pid] = process

        scheduler.start_worker = start_worker
        for name in "ab":
            start_worker(name)
        wait_until(lambda: len(scheduler.scheduler.workers) == 2)
        yield scheduler


def accuracy(result):
    return [(run.backend, run.variant, run.status, run.outputs, run.task_metrics) for run in result.runs]


@pytest.fixture
def path(suite):
    suite(SUITE).with_name("table.txt").touch()
    return suite(SUITE)


def test_a_cluster_gives_a_local_run_s_accuracy_and_files_without_the_user_s_disk(
    cluster, path, tmp_path, monkeypatch
):
    from npubench.bench.suites.cluster import Cluster

    local, call = npubench.run(path, out="local", save_outputs=True), Cluster._call

    def without_the_disk(self, worker, function, *arguments, **keywords):
        with ExitStack() as undo:
            if function.__name__ == "run_cell":
                undo.callback(path.parent.rename(tmp_path / "hidden").rename, path.parent)
            return call(self, worker, function, *arguments, **keywords)

    monkeypatch.setattr(Cluster, "_call", without_the_disk)
    spread = npubench.run(path, out="spread", save_outputs=True, scheduler=cluster.scheduler_address)

    assert accuracy(spread) == accuracy(local)
    assert [run.status for run in spread.runs] == ["ok"] * 3
    assert (spread.workloads, spread.runs[1].options) == (local.workloads, local.runs[1].options)
    assert {run.host for run in spread.runs} == {socket.gethostname()}
    there, here = (np.load(each.folder / each.runs[2].files["outputs"])["y"] for each in (spread, local))
    np.testing.assert_array_equal(there, here)


def test_cells_of_two_suites_never_overlap_on_a_host(cluster, path, tmp_path):
    options = {"fake-a": {"seconds": 0.02, "diary": str(tmp_path / "diary")}}
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(npubench.run, path, backend="fake-a", options=options, scheduler=address)
            for address in (cluster.scheduler_address, None)
        ]
    assert all(run.status == "ok" for each in runs for run in each.result().runs)
    pids, starts, _ = np.loadtxt(tmp_path / "diary").T
    in_order = pids[np.argsort(starts)]
    assert (len(set(pids)), sum(a != b for a, b in pairwise(in_order))) == (4, 3)


def test_a_suite_finishes_when_the_worker_that_runs_a_cell_is_killed(cluster, path, tmp_path):
    diary = tmp_path / "diary"
    options = {"fake-a": {"seconds": 0.05, "diary": str(diary)}}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(npubench.run, path, options=options, scheduler=cluster.scheduler_address)
        wait_until(lambda: diary.exists() and diary.read_text())
        family = {parent.pid for parent in psutil.Process(int(diary.read_text().split()[0])).parents()}
        (victim,) = family & cluster.processes_by_pid.keys()
        cluster.processes_by_pid[victim].kill()
    assert accuracy(running.result()) == accuracy(npubench.run(path))
    assert len(cluster.scheduler.workers) == 1


def test_a_worker_that_comes_back_at_its_address_gets_the_files_again(cluster, path, monkeypatch):
    from npubench.bench.suites.cluster import Cluster

    call, restarted = Cluster._call, []

    def restarting(self, worker, function, *arguments, **keywords):
        if function.__name__ == "run_cell" and not restarted:
            restarted.append(worker)
            for process in cluster.processes_by_pid.values():
                process.kill()
                process.wait()
            wait_until(lambda: not cluster.scheduler.workers)
            cluster.start_worker("again", worker.rpartition(":")[2])
            wait_until(lambda: self._workers() == [worker])
        return call(self, worker, function, *arguments, **keywords)

    monkeypatch.setattr(Cluster, "_call", restarting)
    result = npubench.run(path, backend="fake-a", scheduler=cluster.scheduler_address)
    assert list(cluster.scheduler.workers) == restarted
    assert [run.outputs[0].mse for run in result.runs] == pytest.approx([0.01, 0.04], rel=1e-3)


@pytest.mark.parametrize("absolute", [True, False])
def test_a_cfg_s_opt_config_reaches_a_worker_from_anywhere(cluster, path, absolute, monkeypatch):
    from npubench.bench.suites.cluster import Cluster

    layers, call = Path("layers.json").absolute(), Cluster._call
    layers.write_text("{}")
    cfg = path.with_name("build.cfg")
    cfg.write_text(
        "[Parser]\ninput_model = double.onnx\n[Optimizer]\ncalibration_data = x.npy\n"
        f"opt_config = {layers if absolute else layers.name}\n"
    )

    def without_the_file(self, worker, function, *arguments, **keywords):
        if function.__name__ == "run_cell":
            layers.unlink()
        return call(self, worker, function, *arguments, **keywords)

    monkeypatch.setattr(Cluster, "_call", without_the_file)
    result = npubench.run(
        cfg, backend="noe", time_budget=0.001, threads=1, scheduler=cluster.scheduler_address
    )
    assert result.runs[0].status == "ok"


def test_an_address_without_a_scheduler_is_bad_input(path, monkeypatch):
    monkeypatch.setattr("npubench.bench.suites.cluster._CONNECT_SECONDS", 0.1)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="No Dask scheduler answers"):
            npubench.run(path, scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}")


@pytest.mark.parametrize(("lost", "cause"), [(False, "No worker joined"), (True, "was lost")])
def test_a_lost_cluster_does_not_exit_as_a_failed_gate_does(path, monkeypatch, lost, cause):
    from npubench.bench.suites.cluster import Cluster

    wait = Cluster._wait_for_hosts

    def impatient(self):
        self._patience = 0
        if lost:
            empty.close()
        return wait(self)

    monkeypatch.setattr(Cluster, "_wait_for_hosts", impatient)
    with bare_scheduler() as empty:
        done = CliRunner().invoke(main, ["run", str(path), "--scheduler", empty.scheduler_address])
    assert (done.exit_code, cause in done.stderr) == (2, True)
