"""The two networks of the paper's Tables I and II, with "same" padding, ceiling pooling and ReLU."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from emovote.cnn_plugin.spectrogram import BIN_COUNT, WINDOW_FRAMES


class Convolution(NamedTuple):
    filters: int
    kernel: int = 3
    stride: int = 1
    pooled: bool = False


class Architecture(NamedTuple):
    convolutions: Sequence[Convolution]
    dense_sizes: Sequence[int]


ARCHITECTURES = {
    "dscnn": Architecture(
        [
            Convolution(16, kernel=7, stride=2),
            Convolution(32, kernel=5, stride=2),
            *(Convolution(filters, stride=2) for filters in (32, 64, 64, 128, 128)),
        ],
        [512],
    ),
    "vggish": Architecture(
        [
            Convolution(64, pooled=True),
            Convolution(128, pooled=True),
            Convolution(256),
            Convolution(256, pooled=True),
            Convolution(512),
            Convolution(512, pooled=True),
        ],
        [4096, 4096],
    ),
}


def build_network(
    name: str, output_count: int, *, width: float = 1.0, batch_norm: bool = False, dropout: float = 0.0
) -> nn.Sequential:
    """Build a network for inputs of shape (n_windows, 1, 170, 128). `width` scales every layer."""
    convolutions, dense_sizes = ARCHITECTURES[name]
    layers: list[nn.Module] = []
    channels, frames, bins = 1, WINDOW_FRAMES, BIN_COUNT
    for index, convolution in enumerate(convolutions):
        filters = max(1, round(convolution.filters * width))
        # The first is not normalised: its input is standardised, and its map is the costliest.
        layers += _build_convolution_block(convolution, channels, filters, normalized=batch_norm and index > 0)
        shrink = convolution.stride * (2 if convolution.pooled else 1)
        channels, frames, bins = filters, math.ceil(frames / shrink), math.ceil(bins / shrink)
    layers.append(nn.Flatten())
    sizes = [channels * frames * bins] + [max(output_count, round(size * width)) for size in dense_sizes]
    for inputs, units in pairwise(sizes):
        layers += [nn.Linear(inputs, units), nn.ReLU(inplace=True), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], output_count))


def find_first_dense_layer(network: nn.Sequential) -> int:
    return next(index for index, layer in enumerate(network) if isinstance(layer, nn.Linear))


def _build_convolution_block(
    convolution: Convolution, channels: int, filters: int, *, normalized: bool
) -> list[nn.Module]:
    kernel, stride = convolution.kernel, convolution.stride
    layers: list[nn.Module] = [nn.Conv2d(channels, filters, kernel, stride, padding=kernel // 2, bias=not normalized)]
    if normalized:
        layers.append(nn.BatchNorm2d(filters))
    if convolution.pooled:  # before ReLU, which gives the same values for a quarter of the work
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    return [*layers, nn.ReLU(inplace=True)]
