"""The parts of the backend contract that only show inside the worker, where nothing is copied on the way."""

from copy import deepcopy

import numpy as np


def outputs_survive_later_runs(host, feeds, other_feeds):
    given = deepcopy(feeds)
    outputs = host.run(feeds)
    kept = deepcopy(outputs)
    host.run(other_feeds)
    pairs = [(outputs, kept), (feeds, given)]
    return all(np.array_equal(now[name], before[name]) for now, before in pairs for name in now)


def run_on_views(host, feeds):
    views = {name: np.asfortranarray(value) for name, value in feeds.items()}
    for view in views.values():
        view.flags.writeable = False
    return host.run(views)


def inspect_outputs(host, feeds, taps):
    inspector = host.backend.inspect(host.artifact, taps)
    if inspector is None:
        return None
    tensors = inspector.run(feeds).tensors
    return {name: tensors[name] for name in host.run(feeds)}
