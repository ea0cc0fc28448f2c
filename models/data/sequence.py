"""Frames for a recurrent model, and feeding its state back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np

from npubench.errors import InputError
from npubench.models.data.dataset import Dataset, DerivedDataset, Sample, digest_of
from npubench.models.graph import Tensors, TensorSpec
from npubench.models.model import Model

#: One inference: feeds in, outputs out.
Run = Callable[[Tensors], Tensors]


class StateFeedback:
    """One model's recurrent state over a sequence. `state` maps an input to the output that feeds it."""

    def __init__(self, state: Mapping[str, str]) -> None:
        self._sources, self._values = state, Tensors()

    def inputs(self, sample: Sample) -> Tensors:
        """The state that the last frame left, to lay over this one's feeds: none where a clip starts."""
        return {} if sample.starts_clip else self._values

    def update(self, outputs: Tensors) -> None:
        """Keep the state among a frame's outputs for the next frame."""
        self._values = {name: outputs[source] for name, source in self._sources.items()}

    def run(self, run: Run, sample: Sample, feeds: Tensors | None = None) -> Tensors:
        """Run one frame, on `feeds` if they are not the sample's own, and keep its state."""
        outputs = run((sample.feeds if feeds is None else feeds) | self.inputs(sample))
        self.update(outputs)
        return outputs


class WithStartingState(DerivedDataset):
    """Frames with zeros for each state input that they lack."""

    def __init__(self, frames: Dataset, inputs: Sequence[TensorSpec]) -> None:
        super().__init__(frames)
        self._inputs = list(inputs)

    def __iter__(self) -> Iterator[Sample]:
        starts = {0, *accumulate(self.clip_lengths())}
        for index, frame in enumerate(self._data):
            feeds = {
                spec.name: frame.feeds[spec.name]
                if spec.name in frame.feeds
                else np.zeros(spec.shape, spec.dtype)
                for spec in self._inputs
            }
            yield replace(frame, feeds=feeds, starts_clip=index in starts)

    def digest(self) -> str:
        return digest_of(self._data.digest(), self._inputs, *self.clip_lengths()[:-1])


class RolledState(DerivedDataset):
    """Each frame with the state that the float model has reached by then.

    A clip's first frame is left out, since its zero state would ruin the state's scales. A lone frame follows
    itself.
    """

    def __init__(self, frames: Dataset, model: Model, state: Mapping[str, str]) -> None:
        super().__init__(frames)
        self._model, self._state, self._clips = model, dict(state), frames.clip_lengths()

    def __len__(self) -> int:
        return sum(self.clip_lengths())

    def clip_lengths(self) -> list[int]:
        return [max(1, length - 1) for length in self._clips]

    def __iter__(self) -> Iterator[Sample]:
        from npubench.models.executor import Executor

        executor = Executor(self._model.graph.subgraph(dict.fromkeys(self._state.values())))
        frames, feedback = enumerate(self._data), StateFeedback(self._state)
        for length in self._clips:
            start, first = next(frames)
            feeds = first.feeds
            for index, frame in islice(frames, length - 1) if length > 1 else [(start + 1, first)]:
                frame = replace(frame, starts_clip=False)
                feedback.update(executor.run(feeds))
                state = feedback.inputs(frame)
                for name, value in state.items():
                    if not np.isfinite(value).all():
                        raise InputError(
                            f"The float model's state {name!r} is not finite after frame {index - 1} of "
                            f"{self.origin}. Check --state and the preprocessing."
                        )
                feeds = frame.feeds | state
                yield replace(frame, feeds=feeds)

    def digest(self) -> str:
        return digest_of(self._data.digest(), self._model.digest, self._state)
