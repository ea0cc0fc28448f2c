"""Frames for a recurrent model, with its state."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice

import numpy as np

from npubench.errors import InputError
from npubench.models.data.dataset import Dataset, Sample
from npubench.models.graph import TensorSpec
from npubench.models.model import Model


class WithStartingState(Dataset):
    """`frames`, with zeros for each state input that they lack. `clips` has the length of each clip."""

    def __init__(self, frames: Dataset, inputs: Sequence[TensorSpec], clips: Sequence[int]) -> None:
        self._frames, self._inputs, self._clips = frames, list(inputs), list(clips)
        self.origin, self.synthetic = frames.origin, frames.synthetic

    def __len__(self) -> int:
        return len(self._frames)

    def __iter__(self) -> Iterator[Sample]:
        starts = {0, *accumulate(self._clips)}
        for index, frame in enumerate(self._frames):
            feeds = {
                spec.name: frame.feeds[spec.name]
                if spec.name in frame.feeds
                else np.zeros(spec.shape, spec.dtype)
                for spec in self._inputs
            }
            yield Sample(feeds, frame.pictures, index in starts)

    def digest(self) -> str:
        recipe = (self._frames.digest(), self._inputs, *self._clips[:-1])
        return hashlib.sha256(repr(recipe).encode()).hexdigest()


class RolledState(Dataset):
    """Each frame with the state that the float model has reached by then.

    A clip's first frame is left out, since its zero state would ruin the state's scales. A lone frame follows
    itself.
    """

    def __init__(self, frames: Dataset, model: Model, state: Mapping[str, str], clips: Sequence[int]) -> None:
        self._frames, self._model, self._state, self._clips = frames, model, dict(state), list(clips)
        self.origin, self.synthetic = frames.origin, frames.synthetic

    def __len__(self) -> int:
        return sum(max(1, length - 1) for length in self._clips)

    def __iter__(self) -> Iterator[Sample]:
        from npubench.models.executor import Executor

        executor = Executor(self._model.graph.subgraph(dict.fromkeys(self._state.values())))
        frames = enumerate(self._frames)
        for length in self._clips:
            start, first = next(frames)
            feeds = first.feeds
            for index, frame in islice(frames, length - 1) if length > 1 else [(start + 1, first)]:
                outputs = executor.run(feeds)
                state = {name: outputs[output] for name, output in self._state.items()}
                for name, value in state.items():
                    if not np.isfinite(value).all():
                        raise InputError(
                            f"The float model's state {name!r} is not finite after frame {index - 1} of "
                            f"{self.origin}. Check --state and the preprocessing."
                        )
                feeds = frame.feeds | state
                yield Sample(feeds, frame.pictures)

    def digest(self) -> str:
        return hashlib.sha256(
            repr((self._frames.digest(), self._model.digest, self._state)).encode()
        ).hexdigest()
