import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from npubench.bench.workers.host import Host
from npubench.bench.workers.worker import Worker, WorkerTimeoutError
from npubench.bench.workload import prepare, resolve_workload
from npubench.errors import BackendError

from support import fakes
from support.graphs import Samples
from support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("fake_backends")


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def environment(plugin, **variables):
    return (
        os.environ
        | {"PYTHONPATH": os.pathsep.join(map(str, (plugin, Path(__file__).parents[2])))}
        | variables
    )


def test_a_hang_passes_the_time_limit():
    with Worker("fake-a", timeout=60) as worker:
        worker.call(Host.probe, {"fault": "hang"}, 1)
        worker.timeout = 0.2
        with pytest.raises(WorkerTimeoutError, match=r"0\.2 s during compile"):
            worker.call(Host.compile, None, Samples([]))


def test_an_exception_comes_back_as_a_message_and_noise_stays_off_the_terminal(capfd):
    with Worker("fake-a", timeout=60) as worker:
        worker.call(Host.probe, {"fault": "raise"}, 1)
        worker.call(Host.load, None)
        with pytest.raises(BackendError, match="KeyError: 'blob'"):
            worker.call(Host.run, {})
        assert "Traceback" in worker.log()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_run_leaves_nothing(sent, code, fake_backends, doubling_model, tmp_path):
    pids, scratch, cache = tmp_path / "pids", tmp_path / "tmp", tmp_path / "cache"
    scratch.mkdir()
    arguments = ["--backend", "fake-a", "--set", "fake.fault=hang", "--set", f"fake.pid_file={pids}"]
    with subprocess.Popen(
        [sys.executable, "-m", "npubench", "run", doubling_model, *arguments],
        cwd=tmp_path,
        env=environment(fake_backends, TMPDIR=str(scratch), NPUBENCH_CACHE_DIR=str(cache)),
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        assert set(map(int, pids.read_text().split())) < set(family)
        process.send_signal(sent)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == code
    wait_until(lambda: not any(map(alive, family)))
    assert not list(scratch.glob("npubench-*"))
    assert not list(tmp_path.glob("bench-out/*/*"))
    assert [path.name for path in cache.glob("artifacts/*/files/*")] == ["model.onnx"]


def test_a_script_needs_no_main_guard_and_its_folder_may_shadow_libraries(doubling_model, tmp_path):
    project = tmp_path / "project"
    (project / "models").mkdir(parents=True)
    for name in ("models/__init__.py", "numpy.py", "json.py"):
        (project / name).write_text("raise SystemExit('the user\\'s own module was imported')")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, npubench\n"
        "assert 'numpy' not in sys.modules\n"
        "print(npubench.run(sys.argv[1], backend='onnxruntime', time_budget=0.01).runs[0].status)"
    )
    done = subprocess.run(
        [sys.executable, script, doubling_model], cwd=project, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("ok\n", "")


def test_a_worker_has_the_present_folder_and_variables(tmp_path, monkeypatch):
    Worker("fake-a", timeout=60).close()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "green")
    with Worker("fake-a", timeout=60) as worker:
        assert worker.call(fakes.surroundings) == (tmp_path, "green")


def test_a_worker_is_driven_as_the_manual_of_0_2_0_shows(doubling_model):
    workload = prepare(resolve_workload(doubling_model))
    with Worker("onnxruntime", timeout=300) as worker:
        worker.call(Host.probe, {}, threads=2)
        compiled = worker.call(Host.compile, workload.model, workload.calibration)
        worker.call(Host.load, compiled.artifact)
        worker.call(Host.first_run, next(iter(workload.evaluation)).feeds)
        assert min(worker.call(Host.time, 0.001).run_ms) > 0
