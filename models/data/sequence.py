"""Frames for a recurrent model, with its state."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from npubench.errors import InputError
from npubench.models.data.dataset import Dataset, Sample
from npubench.models.graph import TensorSpec
from npubench.models.model import Model


class WithStartingState(Dataset):
    """`frames`, with zeros for each state input that they lack."""

    def __init__(self, frames: Dataset, inputs: Sequence[TensorSpec]) -> None:
        self._frames, self._inputs = frames, list(inputs)
        self.origin, self.synthetic = frames.origin, frames.synthetic

    def __len__(self) -> int:
        return len(self._frames)

    def __iter__(self) -> Iterator[Sample]:
        for frame in self._frames:
            feeds = {
                spec.name: frame.feeds[spec.name]
                if spec.name in frame.feeds
                else np.zeros(spec.shape, spec.dtype)
                for spec in self._inputs
            }
            yield Sample(feeds, frame.pictures)

    def digest(self) -> str:
        return hashlib.sha256(repr((self._frames.digest(), self._inputs)).encode()).hexdigest()


class RolledState(Dataset):
    """Each frame with the state that the float model has reached by then.

    The first frame is left out, since its zero state would ruin the state's scales. A lone frame follows
    itself.
    """

    def __init__(self, frames: Dataset, model: Model, state: Mapping[str, str]) -> None:
        self._frames, self._model, self._state = frames, model, dict(state)
        self.origin, self.synthetic = frames.origin, frames.synthetic

    def __len__(self) -> int:
        return max(1, len(self._frames) - 1)

    def __iter__(self) -> Iterator[Sample]:
        from npubench.models.executor import Executor

        executor = Executor(self._model.graph.computing(dict.fromkeys(self._state.values())))
        frames = iter(self._frames)
        first = next(frames)
        feeds = first.feeds
        for index, frame in enumerate(frames if len(self._frames) > 1 else [first]):
            outputs = executor.run(feeds)
            state = {name: outputs[output] for name, output in self._state.items()}
            for name, value in state.items():
                if not np.isfinite(value).all():
                    raise InputError(
                        f"The float model's state {name!r} is not finite after frame {index} of "
                        f"{self.origin}. Check --state and the preprocessing."
                    )
            feeds = frame.feeds | state
            yield Sample(feeds, frame.pictures)

    def digest(self) -> str:
        return hashlib.sha256(
            repr((self._frames.digest(), self._model.digest, self._state)).encode()
        ).hexdigest()
