"""The values inside an ncnn net."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from npubench.backends.base import Inspection, Inspector
from npubench.backends.ncnn.binding import Binding
from npubench.backends.ncnn.matching import match_blobs
from npubench.backends.ncnn.session import Engine, NcnnSession, extract
from npubench.models.graph import Array


class NcnnInspector(Inspector):
    """Reads the blobs of the very net that is timed, so a tap cannot undo a fusion."""

    def __init__(self, folder: Path, engine: Engine, taps: Sequence[str]) -> None:
        binding = Binding.load(folder)
        matches = match_blobs(folder, binding, engine.threads) if taps else {}
        self._taps = {name: matches[name] for name in taps if name in matches}
        self._input_taps = [port.name for port in binding.inputs if port.name in taps]
        self._session = NcnnSession(folder, binding, engine)

    def run(self, feeds: Mapping[str, Array]) -> Inspection:
        with self._session.start(feeds) as extractor:
            extractor.set_light_mode(False)
            outputs = self._session.finish(extractor)
            taps = {name: extract(extractor, tap.blob).reshape(tap.shape) for name, tap in self._taps.items()}
        return Inspection({name: np.array(feeds[name]) for name in self._input_taps} | taps | outputs)
