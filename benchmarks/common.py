"""Argument parsing, Markdown table output and resource measurement for the benchmarks."""

import argparse
import os
import resource
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


def build_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True, help="the corpora's directory")
    return parser


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


@dataclass(frozen=True)
class ResourceUsage:
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float

    @property
    def cells(self):
        return f"{self.wall_seconds:.2f}", f"{self.cpu_seconds:.1f}", f"{self.peak_megabytes:.0f}"


def sum_usages(usages):
    """Return the total usage of commands that ran sequentially."""
    return ResourceUsage(
        sum(usage.wall_seconds for usage in usages),
        sum(usage.cpu_seconds for usage in usages),
        max(usage.peak_megabytes for usage in usages),
    )


def select_fastest(usages):
    return min(usages, key=lambda usage: usage.wall_seconds)


def time_call(function, *arguments, clock=time.perf_counter):
    """Return the result of `function(*arguments)` and its duration in seconds."""
    start_time = clock()
    return function(*arguments), clock() - start_time


def measure_command(command, *, cwd=None, **environment):
    """Run `command` and return its usage. Memory is the peak proportional set size (PSS) of its process tree."""
    usage_before, start_time, peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        process = psutil.Popen(list(map(str, command)), cwd=cwd, env=variables, stdout=log, stderr=log)
        sample_time = start_time - 0.15
        while process.poll() is None:
            if time.perf_counter() > sample_time + 0.25:
                with suppress(psutil.Error):
                    process_tree = (process, *process.children(recursive=True))
                    peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in process_tree))
                sample_time = time.perf_counter()
            time.sleep(0.005)
        wall_seconds, usage_after = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
        log.seek(0)
        output = log.read()
    if process.returncode not in (0, 1) or "Traceback" in output:
        raise subprocess.SubprocessError(f"{command} failed:\n{output[-2000:]}")
    cpu_seconds = usage_after.ru_utime + usage_after.ru_stime - usage_before.ru_utime - usage_before.ru_stime
    return ResourceUsage(wall_seconds, cpu_seconds, peak_bytes / 2**20)
