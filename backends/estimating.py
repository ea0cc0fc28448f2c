"""The estimate that a row carries beside its accuracy."""

from npubench.backends.base import Artifact

with_estimate = Artifact.with_estimate
