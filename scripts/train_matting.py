# /// script
# requires-python = ">=3.11"
# dependencies = ["npubench", "torch>=2.11"]
#
# [tool.uv.sources]
# npubench = { path = "..", editable = true }
# ///
"""Train the default workload's network, on a CUDA GPU if there is one.

Example:
  uv run --script scripts/train_matting.py --out models/zoo/matting.npz
"""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from npubench.models.graph import Array, Graph
from npubench.models.zoo.clips import film, photo, portrait
from npubench.models.zoo.rvm import RVM_SMALL, rvm
from npubench.models.zoo.weights import SeededWeights

# The motorcycle photos are left out: one is the backdrop of the default evaluation clip.
PHOTOS = [
    *("brick.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "color.png", "grass.png"),
    *("gravel.png", "hubble_deep_field.jpg", "ihc.png", "page.png", "retina.jpg", "rocket.jpg"),
]
CLIP_LENGTH = 5
LEARNING_RATE = 2e-3


def clip_with_gradient(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A pixel that is clipped to the wrong end must still learn."""
    return x.detach().clamp(low, high) + (x - x.detach())


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "AveragePool": lambda x, kernel_shape, **_: functional.avg_pool2d(x, kernel_shape),
    "Clip": clip_with_gradient,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": lambda *operands, strides, pads, dilations, **_: functional.conv2d(
        *operands, stride=strides, padding=pads[:2], dilation=dilations
    ),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(
        x, kernel_shape, strides, pads[:2]
    ),
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Resize": lambda x, scales, **_: functional.interpolate(x, scale_factor=scales[2:], mode="bilinear"),
    "Sigmoid": torch.sigmoid,
    "Split": lambda x, sizes, axis: x.split(sizes, axis),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
}


class TrainableGraph:
    """Runs the zoo's own graph in torch, so that the architecture is written once."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph = graph
        self.weights = {
            name: torch.tensor(graph.constants[name], device=device, requires_grad=True)
            for node in graph.nodes
            if node.op == "Conv"
            for name in node.inputs[1:]
        }
        self.constants = {
            name: value.tolist() if value.ndim else torch.tensor(value, device=device)
            for name, value in graph.constants.items()
            if name not in self.weights
        }

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = self.constants | self.weights | dict(zip(self.graph.inputs, inputs, strict=True))
        for node in self.graph.nodes:
            result = OPERATORS[node.op](*(values[name] for name in node.reads), **node.attributes)
            values.update(zip(node.outputs, result if isinstance(result, tuple) else [result], strict=True))
        return [values[name] for name in self.graph.outputs]


class Clips(IterableDataset[Array]):
    """Endless clips as bytes: frames x (frame, foreground, alpha) x height x width."""

    def __iter__(self) -> Iterator[Array]:
        cv2.setNumThreads(0)
        worker = get_worker_info()
        random = np.random.default_rng(worker.id if worker else 0)
        photos, subject = [photo(name) for name in PHOTOS], portrait()
        scenery = partial(random_scenery, photos, random)
        while True:
            clip = film(vary(subject, scenery, random), scenery(), CLIP_LENGTH, RVM_SMALL.size, random)
            planes = np.concatenate([clip.frames, clip.foreground, clip.alpha], axis=-1)
            yield (planes * 255 + 0.5).astype(np.uint8).transpose(0, 3, 1, 2)


def random_scenery(photos: list[Array], random: np.random.Generator) -> Array:
    """Patches of several photos, since any one of them is plainer than a real room."""

    def pick() -> Array:
        turned = np.rot90(photos[random.integers(len(photos))], random.integers(4))
        return recolour(np.ascontiguousarray(turned), 0.3, random)

    scenery = pick()
    for _ in range(random.integers(3)):
        patches = cv2.resize(random.random((random.integers(3, 16),) * 2, np.float32), scenery.shape[:2])
        cv2.copyTo(pick(), (patches > 0.55).astype(np.uint8), scenery)
    return scenery


def vary(subject: Array, scenery: Callable[[], Array], random: np.random.Generator) -> Array:
    """The subject in other light and proportions, and now and then in the texture of another photo."""
    width, height = (random.uniform(0.85, 1.15, 2) * subject.shape[1::-1]).astype(int)
    subject = cv2.resize(subject[:, :: random.choice([-1, 1])], (width, height))
    colours = recolour(np.ascontiguousarray(subject[..., :3]), 0.1, random)
    if random.random() < 0.25:
        colours = (colours + scenery()[:height, :width]) / 2
    return np.dstack([colours, subject[..., 3]])


def recolour(image: Array, strength: float, random: np.random.Generator) -> Array:
    mix = (np.eye(3, 4) + random.normal(0, strength / 2, (3, 4))) * random.uniform(0.7, 1.2)
    return cv2.transform(image, mix).clip(0, 1)


def matting_loss(foreground: Tensor, alpha: Tensor, true_foreground: Tensor, true_alpha: Tensor) -> Tensor:
    """Over clips x frames x channels x height x width: alpha, its edges, its flicker, and the colours."""
    error = alpha - true_alpha
    changes = sum(error.diff(dim=axis).abs().mean() for axis in (1, 3, 4))
    colours = ((foreground - true_foreground).abs() * (true_alpha > 0)).mean()
    return error.abs().mean() + error.square().mean() + changes / 2 + colours


def train(steps: int, batch: int) -> dict[str, Array]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    graph = rvm(RVM_SMALL, SeededWeights())
    network = TrainableGraph(graph, device)
    optimizer = torch.optim.AdamW(network.weights.values(), LEARNING_RATE, weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1)
    loader = DataLoader(Clips(), batch, num_workers=(os.cpu_count() or 1) - 1)
    states = [torch.zeros(batch, *spec.shape[1:], device=device) for spec in graph.input_specs[1:]]
    # Half the clips start from the state that the last one left, as after a cut in a long video.
    continues = (torch.arange(batch, device=device) % 2).reshape(-1, 1, 1, 1)
    for step, clips in zip(range(steps), loader, strict=False):
        frames, true_foreground, true_alpha = (clips.to(device) / 255).split(3, dim=2)
        states = [state.detach() * continues for state in states]
        results = []
        for frame in frames.unbind(1):
            foreground, alpha, *states = network(frame, *states)
            results.append(torch.cat([foreground, alpha], dim=1))
        foregrounds, alphas = torch.stack(results, dim=1).split(3, dim=2)
        loss = matting_loss(foregrounds, alphas, true_foreground, true_alpha)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.weights.values(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 200 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    return {name: weight.detach().cpu().numpy() for name, weight in network.weights.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the .npz to write")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=24, help="clips in a step")
    arguments = parser.parse_args()
    np.savez(arguments.out, allow_pickle=False, **train(arguments.steps, arguments.batch))
