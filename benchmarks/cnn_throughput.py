"""Compare the training throughput of emovote's loop and a plain float32 PyTorch loop at the same batch size.

The inputs are random, which is sufficient for timing. The plain loop's windows are extracted in advance and are
already on the device.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from timeit import repeat

import numpy as np
import torch
from torch import nn

from emovote.cnn_plugin.dataset import ClassificationDataset, WindowStore
from emovote.cnn_plugin.networks import build_network
from emovote.cnn_plugin.spectrogram import BIN_COUNT, WINDOW_FRAMES
from emovote.cnn_plugin.trainer import Schedule, Trainer
from emovote.core.runtime.device import has_native_bfloat16, resolve_device
from emovote.core.runtime.process import configure_allocator

BATCH_SIZE, CLASS_COUNT, ROUND_COUNT = 32, 5, 5


def build_plain_epoch(name, windows, labels):
    inputs = windows.gather_windows(torch.from_numpy(windows.starts).to(windows.frames.device)).float()[:, None]
    network, targets = build_network(name, CLASS_COUNT).to(inputs.device), torch.from_numpy(labels).to(inputs.device)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)

    def run_epoch():
        for rows in torch.randperm(len(labels), device=inputs.device).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(inputs[rows]), targets[rows])
            loss.backward()
            optimizer.step()
        return loss.item()

    return run_epoch


def build_emovote_epoch(name, windows, labels):
    configure_allocator()  # as the command line does
    dataset, schedule = ClassificationDataset(windows, labels), Schedule(1, BATCH_SIZE, 1e-4)
    return Trainer(build_network(name, CLASS_COUNT), dataset, schedule, np.random.default_rng(0)).train_epoch


def measure_throughput(build_epoch, name, device):
    step_count = {"dscnn": 100 if device.type == "cuda" else 30, "vggish": 30 if device.type == "cuda" else 1}[name]
    rng = np.random.default_rng(0)
    utterances = list(rng.standard_normal((step_count * BATCH_SIZE, WINDOW_FRAMES, BIN_COUNT), np.float32))
    labels = rng.integers(CLASS_COUNT, size=len(utterances))
    run_epoch = build_epoch(name, WindowStore(utterances, np.zeros(BIN_COUNT), 1.0, device, cover=False), labels)
    return len(labels) / np.median(repeat(run_epoch, number=1, repeat=1 + (ROUND_COUNT if step_count > 1 else 2))[1:])


def compare_loops(name, device):
    """Run each loop in its own process, because emovote's loop also configures the process's allocator."""
    rates = []
    for build_epoch in (build_plain_epoch, build_emovote_epoch):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            rates.append(pool.submit(measure_throughput, build_epoch, name, device).result())
    plain_rate, emovote_rate = rates
    print(
        f"{name}: plain {plain_rate:,.1f}, emovote {emovote_rate:,.1f} windows/s: {emovote_rate / plain_rate:.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["dscnn", "vggish"])
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, bfloat16: {has_native_bfloat16(device)}")
    for network in arguments.networks:
        compare_loops(network, device)
