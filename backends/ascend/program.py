"""An `.om` file, ready to run."""

from collections.abc import Sequence
from threading import Lock

from npubench.backends.ascend.header import Gear
from npubench.backends.ascend.om import OmFile
from npubench.backends.ascend.ports import from_buffer, to_buffer
from npubench.models.executor import Executor
from npubench.models.graph import Array
from npubench.quant.targets.ascend.execution import load_lowered


class OmExecutor:
    """Gears are prepared when first used, except the largest."""

    def __init__(self, file: OmFile, threads: int | None) -> None:
        self.header = file.header
        self._file: OmFile | None = file
        self._threads = threads
        self._executors: dict[tuple[int, ...], Executor] = {}
        self._lock = Lock()
        self._executor(file.gears[-1])

    def run(self, gear: Gear, stored: Sequence[Array]) -> list[Array]:
        feeds = {port.name: from_buffer(port, x) for port, x in zip(gear.inputs, stored, strict=True)}
        results = self._executor(gear).run(feeds).values()
        return [
            to_buffer(port, y, self.header.overflow) for port, y in zip(gear.outputs, results, strict=True)
        ]

    def _executor(self, gear: Gear) -> Executor:
        with self._lock:
            if self._file and gear.key not in self._executors:
                self._executors[gear.key] = load_lowered(self._file.program(gear), self._threads)
                if len(self._executors) == len(self.header.gears):
                    self._file = None
            return self._executors[gear.key]
