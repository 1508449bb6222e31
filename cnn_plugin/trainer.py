"""One epoch of training, for every network and device."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from emovote.cnn_plugin.augmentation import SpectrogramAugmenter
from emovote.cnn_plugin.dataset import WindowDataset, WindowStore, as_images
from emovote.cnn_plugin.networks import find_first_dense_layer
from emovote.core.runtime.device import has_native_bfloat16

log = logging.getLogger(__name__)

_STEPS_BEFORE_CAPTURE = 3
_WARM_UP_FRACTION = 0.15
_SLOW_TRAINING_SECONDS = 12 * 60  # five folds of this make an hour
_SCORING_BATCH = 32
# torch's generators and flags belong to the process, so trainings in two threads must take turns.
_TORCH_SETTINGS = threading.Lock()


@contextmanager
def seed_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Make torch deterministic on `device` under `seed`, and restore its generators and flags on exit."""
    accelerators = [] if device.type == "cpu" else [device]
    with (
        _TORCH_SETTINGS,
        torch.random.fork_rng(accelerators, device_type=device.type),
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
    ):
        # `torch.manual_seed` would also reseed the devices that are not in use, and those are not put back.
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    one_cycle: bool = False
    weight_decay: float = 0.0
    random_crops: bool = False
    distort: bool = False


class Trainer:
    """Trains a network. All randomness except dropout comes from `rng`, so it is the same on every device."""

    def __init__(
        self, network: nn.Sequential, examples: WindowDataset, schedule: Schedule, rng: np.random.Generator
    ) -> None:
        self.device, self.examples, self.schedule, self.rng = examples.targets.device, examples, schedule, rng
        self.network = network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.steps_per_epoch = math.ceil(len(examples) / schedule.batch_size)
        self.steps = 0
        self._bfloat16 = has_native_bfloat16(self.device)
        self._input_dtype = torch.bfloat16 if self._bfloat16 else torch.float32
        self._augmenter = SpectrogramAugmenter(self.device, self._input_dtype) if schedule.distort else None
        # On a CPU, converting a large dense layer's weights and gradient costs more than bfloat16 saves.
        split = find_first_dense_layer(network) if self.device.type == "cpu" else len(network)
        self._autocast_layers, self._float32_layers = network[:split], network[split:]
        on_cuda = self.device.type == "cuda"
        # A CUDA graph reads the rate from a tensor.
        self._rate = torch.tensor(schedule.learning_rate, device=self.device)
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(), self._rate, weight_decay=schedule.weight_decay, fused=True, capturable=on_cuda
        )
        self._loss_total = torch.zeros((), device=self.device)
        self._run: Callable[[Tensor], None] = _CudaGraphStep(self._train_step) if on_cuda else self._train_step

    @property
    def epochs(self) -> int:
        """The number of completed epochs."""
        return self.steps // self.steps_per_epoch

    def train_epoch(self) -> float:
        """Train for one epoch, and return the mean loss."""
        self.network.train()
        self._loss_total.zero_()
        for batch in self._plan_epoch():
            started = time.perf_counter()
            if self.schedule.one_cycle:
                self._rate.fill_(self._compute_one_cycle_rate())
            self._run(batch)
            self.steps += 1
            if self.steps == 2 and self.device.type == "cpu":
                self._warn_if_slow(time.perf_counter() - started)
        return self._loss_total.item() / self.steps_per_epoch

    def evaluate_loss(self, examples: WindowDataset) -> float:
        self.network.eval()
        outputs = predict_windows(examples.windows, self._forward)
        return examples.compute_loss(outputs, torch.arange(len(examples), device=self.device)).item()

    def _plan_epoch(self) -> Tensor:
        """Return (start, row, augmentation parameters) for each step and batch item. The last batch wraps around."""
        windows = self.examples.windows
        starts = windows.sample_starts(self.rng) if self.schedule.random_crops else windows.starts
        rows = np.resize(self.rng.permutation(len(starts)), self.steps_per_epoch * self.schedule.batch_size)
        columns = [starts[rows], rows]
        if self._augmenter:
            columns.append(self._augmenter.sample_parameters(len(rows), self.rng))
        plan = torch.from_numpy(np.column_stack(columns)).to(self.device)
        return plan.view(self.steps_per_epoch, self.schedule.batch_size, -1)

    def _compute_one_cycle_rate(self) -> float:
        progress = (self.steps + 0.5) / (self.schedule.epochs * self.steps_per_epoch)
        if progress < _WARM_UP_FRACTION:
            return self.schedule.learning_rate * (progress / _WARM_UP_FRACTION)
        angle = math.pi * (progress - _WARM_UP_FRACTION) / (1 - _WARM_UP_FRACTION)
        return self.schedule.learning_rate * (1 + math.cos(angle)) / 2

    def _train_step(self, batch: Tensor) -> None:
        starts, rows, augmentation_parameters = batch[:, 0], batch[:, 1], batch[:, 2:]
        inputs = self.examples.windows.gather_windows(starts)
        if self._augmenter:
            inputs = self._augmenter.apply_parameters(inputs, augmentation_parameters)
        self.optimizer.zero_grad()
        loss = self.examples.compute_loss(self._forward(as_images(inputs)), rows)
        loss.backward()
        self.optimizer.step()
        self._loss_total += loss.detach()

    def _forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bfloat16, cache_enabled=False):
            hidden = self._autocast_layers(inputs.to(self._input_dtype))
        return self._float32_layers(hidden.float())

    def _warn_if_slow(self, step_seconds: float) -> None:
        seconds = step_seconds * self.steps_per_epoch * self.schedule.epochs
        if seconds > _SLOW_TRAINING_SECONDS:
            log.warning(
                "This CPU needs about %.1f hours to train this network once, and an evaluation trains it at least once "
                'per fold. A GPU (`device="cuda"`), fewer epochs or a smaller width would shorten that.',
                seconds / 3600,
            )


class _CudaGraphStep:
    """Replays a step as one CUDA graph: launching a small network's kernels costs more than running them."""

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self.step, self.calls = step, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, batch: Tensor) -> None:
        self.calls += 1
        if self.calls <= _STEPS_BEFORE_CAPTURE:  # real steps, which also make the optimiser's state
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(batch)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.calls == _STEPS_BEFORE_CAPTURE + 1:
            self.batch = batch.clone()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.step(self.batch)
        self.batch.copy_(batch)
        self.graph.replay()


@torch.no_grad()
def predict_windows(windows: WindowStore, forward: Callable[[Tensor], Tensor]) -> Tensor:
    batches = torch.from_numpy(windows.starts).to(windows.frames.device).split(_SCORING_BATCH)
    return torch.cat([forward(as_images(windows.gather_windows(starts))) for starts in batches])
