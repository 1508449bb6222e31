"""Selection of the PyTorch device and of its precision."""

from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING

from emovote.core.errors import EmovoteError, make_unknown_name_error, require_extra

if TYPE_CHECKING:
    import torch

DEVICES = ("auto", "cpu", "cuda", "mps")


def validate_device_name(name: str) -> None:
    """Raise for an unknown device name, without importing torch."""
    if name not in DEVICES:
        raise make_unknown_name_error("device", name, DEVICES)


def is_gpu_device(name: str) -> bool:
    """Return whether `name` resolves to a GPU. Importing torch takes seconds, so CPU-only builds are not queried."""
    validate_device_name(name)
    if name == "cpu" or (name == "auto" and not _is_gpu_torch_installed()):
        return False
    require_extra("torch", f"The device {name}")
    return resolve_device(name).type != "cpu"


@cache
def _is_gpu_torch_installed() -> bool:
    return all(map(find_spec, ("torch", "transformers"))) and not metadata.version("torch").endswith("+cpu")


def resolve_device(name: str) -> "torch.device":
    """Resolve "auto" to the fastest available device, and raise if the requested one is unavailable."""
    import torch

    validate_device_name(name)
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind in is_available if is_available[kind])
    if not is_available[name]:
        raise EmovoteError(f'PyTorch finds no {name} device. Pass `device="auto"` or `device="cpu"`.')
    return torch.device(name)


def has_native_bfloat16(device: "torch.device") -> bool:
    """Return whether the hardware has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
