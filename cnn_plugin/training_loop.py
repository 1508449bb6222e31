"""The training loop over epochs: model selection on the validation loss, and resuming from a cached checkpoint."""

import hashlib
import logging
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emovote.cnn_plugin.dataset import WindowDataset
from emovote.cnn_plugin.trainer import Trainer
from emovote.core.errors import EmovoteError
from emovote.core.runtime.versions import get_environment_versions
from emovote.core.storage.state import State
from emovote.pipeline.cache import Cache, compute_cache_key

log = logging.getLogger(__name__)

_CACHE_SECTION = "training"
_MIN_SAVE_INTERVAL_SECONDS = 30
_MAX_SAVE_TIME_FRACTION = 0.04  # VGGish's state is over 3 GB
# Computed on import, so that it describes the code that runs, even if a file is edited during a training.
_SOURCE_DIGESTS = {
    path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(__file__).parent.glob("*.py")
}


class TrainingCheckpoint:
    """A cache entry for one training. Its key covers the settings, the data and this package's source."""

    def __init__(self, settings: Any, datasets: Sequence[WindowDataset]) -> None:
        self._cache = Cache.from_environment()
        self._key = compute_cache_key(
            settings, [_hash_dataset(dataset) for dataset in datasets], get_environment_versions(), _SOURCE_DIGESTS
        )
        self._next_save = time.monotonic() + _MIN_SAVE_INTERVAL_SECONDS

    @property
    def exists(self) -> bool:
        return self._cache.has_entry(_CACHE_SECTION, self._key)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def load(self) -> State | None:
        return self._cache.get(_CACHE_SECTION, self._key)

    def save(self, state: State) -> None:
        """Store `state`. A failed write, as on a full disk, is logged and does not stop the training."""
        started = time.monotonic()
        try:
            self._cache.put(_CACHE_SECTION, self._key, state)
        except EmovoteError as error:
            log.warning("This training cannot be resumed from here if it is stopped. %s", error)
        seconds = time.monotonic() - started
        self._next_save = started + max(_MIN_SAVE_INTERVAL_SECONDS, seconds / _MAX_SAVE_TIME_FRACTION)


def _hash_dataset(dataset: WindowDataset) -> str:
    digest = hashlib.sha256(dataset.windows.frames.cpu().numpy().data)
    digest.update(dataset.windows.lengths.tobytes())
    digest.update(dataset.targets.cpu().numpy().tobytes())
    return digest.hexdigest()


log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
_TRANSIENT_RECORD = {"passing": True}  # on a terminal, the next log record overwrites this one


def train_network(
    trainer: Trainer, validation: WindowDataset | None, checkpoint: TrainingCheckpoint, name: str
) -> tuple[Arrays, list[float]]:
    """Run the schedule. Return the weights of lowest validation loss, or else the last, and the validation losses."""
    saved = checkpoint.load() or {"kept": {}, "losses": []}
    best_weights, losses = saved["kept"], saved["losses"]
    if saved.get("finished"):
        log.info("%s: this training is finished in the cache.", name)
        return best_weights, losses
    if "trainer" in saved:
        _restore_state(trainer, saved.pop("trainer"))
        log.info("%s: resuming after epoch %d of %d.", name, trainer.epochs, trainer.schedule.epochs)
    while trainer.epochs < trainer.schedule.epochs:
        if checkpoint.is_due:
            checkpoint.save({"kept": best_weights, "losses": losses, "trainer": _capture_state(trainer)})
        report = f"loss {_validate_loss(trainer.train_epoch(), name, trainer.epochs):.3f}"
        if validation:
            losses.append(_validate_loss(trainer.evaluate_loss(validation), name, trainer.epochs))
            report += f", validation loss {losses[-1]:.3f}"
            if losses[-1] <= min(losses):
                best_weights = _as_arrays(trainer.network.state_dict())
        log.info(
            "%s, epoch %d of %d: %s", name, trainer.epochs, trainer.schedule.epochs, report, extra=_TRANSIENT_RECORD
        )
    best_weights = best_weights or _as_arrays(trainer.network.state_dict())
    if checkpoint.exists or checkpoint.is_due:
        checkpoint.save({"kept": best_weights, "losses": losses, "finished": True})
    return best_weights, losses


def _validate_loss(loss: float, name: str, epoch: int) -> float:
    if not math.isfinite(loss):
        raise EmovoteError(f"{name}: the loss diverged in epoch {epoch}. Lower its learning_rate.")
    return loss


def _capture_state(trainer: Trainer) -> State:
    """Return all state that later epochs depend on."""
    return {
        "steps": trainer.steps,
        "network": _as_arrays(trainer.network.state_dict()),
        "optimizer": [_as_arrays(trainer.optimizer.state[weight]) for weight in trainer.network.parameters()],
        "random": trainer.rng.bit_generator.state,
        "dropout": _get_rng_module(trainer.device).get_rng_state().numpy(),
    }


def _restore_state(trainer: Trainer, snapshot: State) -> None:
    trainer.steps = snapshot["steps"]
    trainer.network.load_state_dict({name: torch.from_numpy(array) for name, array in snapshot["network"].items()})
    for weight, moments in zip(trainer.network.parameters(), snapshot["optimizer"], strict=True):
        trainer.optimizer.state[weight] = {name: _match_memory_format(weight, array) for name, array in moments.items()}
    trainer.rng.bit_generator.state = snapshot["random"]
    _get_rng_module(trainer.device).set_rng_state(torch.from_numpy(snapshot["dropout"]))


def _match_memory_format(weight: Tensor, array: np.ndarray) -> Tensor:
    """Copy `array` into the memory format of `weight`: the fused optimizer assumes, unchecked, that they match."""
    if array.shape != weight.shape:  # the count of steps
        return torch.tensor(array, device=weight.device)
    return torch.empty_like(weight).copy_(torch.from_numpy(array))


def _get_rng_module(device: torch.device) -> Any:
    return torch if device.type == "cpu" else torch.get_device_module(device)


def _as_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in tensors.items()}
