"""The link between the harness and a worker, wherever that runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol


class WorkerEndedError(Exception):
    """The worker is gone. The message says how, as in "crashed (SIGSEGV)"."""


class Transport(Protocol):
    """Starts one worker, and carries files and named calls to it."""

    def start(self, backend: str) -> None:
        """Begin starting the worker, without waiting for it."""

    def cores(self) -> int:
        """The physical cores that the worker may use."""

    def put(self, folder: Path) -> Path:
        """Make a folder of this machine readable there, and give its path there."""

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], timeout: float) -> Any:
        """Give or raise the worker's answer, as `Host.answer` does.

        After `timeout` seconds without a sign of progress, stop the worker and raise `TimeoutError`.
        If it ends by itself, raise `WorkerEndedError`.
        """

    def log(self) -> str:
        """The end of what the worker has printed."""

    def close(self) -> None:
        """End the worker and every process that it started, and remove its files."""
