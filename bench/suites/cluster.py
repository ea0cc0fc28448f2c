"""Handing a suite's cells to a Dask cluster, one at a time to each host.

Dask would give a host as many cells as it has threads, to wait there while other hosts stand idle, and would
move a cell to a worker that lacks its files. So the choice of worker is made here.
"""

import logging
import threading
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import Any, Self, TypeVar

from distributed import Client, KilledWorker
from distributed.comm.addressing import get_address_host
from distributed.utils import silence_logging_cmgr

from npubench.bench.harness.cache import source_digest
from npubench.bench.progress import Progress
from npubench.bench.suites import remote
from npubench.bench.suites.cell import Cell, CellResult, cell_files
from npubench.bench.suites.parcel import mirrored
from npubench.bench.suites.remote import WorkerLostError
from npubench.errors import BackendError, InputError, NpubenchError
from npubench.files import replacing

T = TypeVar("T")

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.5
# A cell that has lost this many workers is probably what kills them.
_MOST_ATTEMPTS = 3


class ClusterLostError(BackendError):
    """The scheduler, or every worker, is gone. That says nothing of the model, as exit code 1 would."""

    exit_code = InputError.exit_code


class Cluster:
    """A Dask cluster that runs cells.

    `patience` is how many seconds to wait when the cluster has no worker.
    """

    def __init__(self, address: str, patience: float, progress: Progress) -> None:
        self._address, self._patience, self._progress = address, patience, progress
        self._token = uuid.uuid4().hex
        self._sent: defaultdict[str, set[Path]] = defaultdict(set)
        self._leaving = threading.Event()
        if not address.strip():
            raise InputError("--scheduler is empty. Give an address, such as tcp://HOST:8786.")
        try:
            self._client: Any = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address} ({error}). Give the address that `dask scheduler` "
                "prints, such as tcp://HOST:8786."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._sent:
            with suppress(WorkerLostError, NpubenchError):
                self._call(worker, remote.clean_up, self._token)
        # A client that has lost its scheduler logs a traceback as it closes.
        with silence_logging_cmgr(logging.CRITICAL):
            self._client.close()

    def run(self, cells: Sequence[Cell], folder: Path | None) -> Generator[tuple[Cell, CellResult]]:
        """The cells as they finish, with their files already under `folder`."""
        waiting, attempts = deque(cells), Counter[str]()
        busy: dict[Future[CellResult], tuple[str, Cell]] = {}
        with ThreadPoolExecutor(max(len(cells), 1)) as threads:
            try:
                while waiting or busy:
                    hosts = self._hosts() if busy else self._wait_for_hosts()
                    for host in hosts.keys() - {host for host, _ in busy.values()}:
                        if waiting:
                            cell = waiting.popleft()
                            busy[threads.submit(self._run_cell, hosts[host], cell, folder)] = host, cell
                    for finished in wait(busy, _POLL_SECONDS, FIRST_COMPLETED).done:
                        host, cell = busy.pop(finished)
                        try:
                            yield cell, finished.result()
                        except WorkerLostError:
                            attempts[cell.key] += 1
                            self._progress.say(f"A worker on {host} was lost while it ran {cell}.")
                            if attempts[cell.key] < _MOST_ATTEMPTS:
                                waiting.appendleft(cell)
                            else:
                                yield cell, cell.failed(f"{_MOST_ATTEMPTS} workers died while they ran it.")
            finally:
                self._leaving.set()

    def _workers(self) -> list[str]:
        if self._client.status == "running":
            with suppress(OSError):
                return sorted(self._client.nthreads())
        raise ClusterLostError(f"The scheduler at {self._address} was lost. Run the same command to resume.")

    def _hosts(self) -> dict[str, str]:
        """A worker of each host, by choice one that has files already."""
        workers = sorted(self._workers(), key=lambda worker: worker in self._sent)
        return {get_address_host(worker): worker for worker in workers}

    def _wait_for_hosts(self) -> dict[str, str]:
        deadline = monotonic() + self._patience
        while not (hosts := self._hosts()):
            self._progress.step("Waiting for a worker")
            if monotonic() > deadline:
                raise ClusterLostError(
                    f"No worker joined in {self._patience:g} s. Start one with "
                    f"`dask worker {self._address}`, and run the same command to resume."
                )
            sleep(_POLL_SECONDS)
        return hosts

    def _run_cell(self, worker: str, cell: Cell, folder: Path | None) -> CellResult:
        def call(function: Callable[..., T], *args: Any) -> T:
            return self._call(worker, function, self._token, *args, stop=self._leaving)

        # Asked before every cell, since a new worker can come up at an old one's address.
        if self._call(worker, source_digest) != source_digest():
            raise InputError(f"The worker {worker} has another version of npubench. Install the same on all.")
        if call(remote.begin):
            self._sent[worker] = set()
        for path in sorted(cell.files - self._sent[worker]):
            source = cell.stand_ins.get(path, path)
            with source.open("rb") as file:
                for offset in range(0, max(source.stat().st_size, 1), remote.PIECE_BYTES):
                    call(remote.store_piece, str(path), offset, file.read(remote.PIECE_BYTES))
            self._sent[worker].add(path)
        result = CellResult.model_validate_json(call(remote.run_cell, str(cell.job), folder is not None))
        if names := {name for run in result.runs for name in run.files.values()}:
            assert folder
            with cell_files(folder / cell.folder) as place:
                for name in names:
                    with replacing(mirrored(place, f"/{name}")) as scratch, scratch.open("wb") as copy:
                        while piece := call(remote.read_piece, name, copy.tell()):
                            copy.write(piece)
        return result

    def _call(
        self, worker: str, function: Callable[..., T], *args: Any, stop: threading.Event | None = None
    ) -> T:
        # Dask takes a bare string among the arguments for the key of a task, if one has that name.
        task = self._client.submit(partial(function, *args), workers=[worker], pure=False)
        try:
            # A task that is bound to a dead worker waits for ever.
            while True:
                with suppress(TimeoutError):
                    value: T = task.result(_POLL_SECONDS)
                    return value
                if (stop and stop.is_set()) or worker not in self._workers():
                    raise WorkerLostError
        except (KilledWorker, CancelledError):
            raise WorkerLostError from None
        except InputError as error:
            raise InputError(f"On the worker {worker}: {error}") from None
        except ImportError as error:
            raise InputError(
                f"The worker {worker} lacks npubench or a library ({error}). Install it there."
            ) from None
        finally:
            task.release()
