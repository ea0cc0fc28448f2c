"""Small models and datasets made in memory."""

import hashlib

import onnx

from npubench.models.data.dataset import Dataset, Sample
from npubench.models.loading import load_model
from npubench.models.serde import infer_specs, to_proto


def save(graph, path):
    onnx.save(to_proto(infer_specs(graph)), path)
    return path


def model_of(graph, folder):
    return load_model(save(graph, folder / "model.onnx"))


class Samples(Dataset):
    origin = "memory"

    def __init__(self, feeds):
        self.feeds = list(feeds)

    def __len__(self):
        return len(self.feeds)

    def __iter__(self):
        return (Sample(feeds) for feeds in self.feeds)

    def digest(self):
        return hashlib.sha256(
            b"".join(x.tobytes() for feeds in self.feeds for x in feeds.values())
        ).hexdigest()
