"""Library calls restore process-wide state, and commands leave no child processes."""

import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
from support import resample_to, write_wav
from threadpoolctl import threadpool_info, threadpool_limits

import emovote
from emovote.audio import load_audio
from emovote.pipeline.resources import open_resources


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    """Set the limit in a short-lived thread: threadpoolctl lets no other thread change a live thread's limit."""
    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 2, "blas").result()
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limits.restore_original_limits).result()


def test_overlapping_calls_restore_blas_threads_and_warning_filters(two_blas_threads):
    """The calls start and end in the same order, which breaks a naive save and restore."""
    first_started, second_started, first_ended = (threading.Event() for _ in range(3))

    def run_task(started_event, resume_event):
        started_event.set()
        assert resume_event.wait(20)
        return get_blas_thread_counts()

    with open_resources(1) as resources, ThreadPoolExecutor(2) as pool:
        filters, initial_counts = list(warnings.filters), get_blas_thread_counts()
        first = pool.submit(resources.map, run_task, [(first_started, second_started)], "threads")
        assert first_started.wait(20)
        second = pool.submit(resources.map, run_task, [(second_started, first_ended)], "threads")
        assert first.result() == [{1}]
        first_ended.set()
        assert second.result() == [{1}]
        assert get_blas_thread_counts() == initial_counts == {2}
    assert warnings.filters == filters


def test_the_library_does_not_tune_the_allocator(table):
    code = f"""
import ctypes, emovote
loaded, load = [], ctypes.CDLL.__getattr__
ctypes.CDLL.__getattr__ = lambda library, name: loaded.append(name) or load(library, name)
emovote.train({str(table)!r}, config="quick", split="none", jobs=1).predict({str(table)!r})
print(len(loaded) > 0, "mallopt" in loaded)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True False\n"


def test_thread_count_is_bounded_over_many_files(model_file, speech, tmp_path):
    file, thread_counts = write_wav(tmp_path / "a.wav", resample_to(load_audio(speech), 44100), 44100), []
    for _ in emovote.load(model_file, jobs=1).stream([file] * 80):
        thread_counts.append(psutil.Process().num_threads())
    assert max(thread_counts) <= thread_counts[0] + 4


@pytest.fixture
def start_prediction(model_file, table):
    arguments = [sys.executable, "-m", "emovote", "predict", *[table] * 20, "--model", model_file]
    processes = []

    def start_process(jobs, row_count):
        # A background test process ignores SIGINT, and its children would inherit that.
        restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        processes.append(
            psutil.Popen([*map(str, arguments), "--jobs", str(jobs)], stdout=subprocess.PIPE, preexec_fn=restore_sigint)
        )
        for _ in range(row_count):
            processes[-1].stdout.readline()
        return processes[-1]

    yield start_process
    for process in processes:
        if process.poll() is None:
            process.kill()
        process.stdout.close()


@pytest.mark.slow
def test_workers_exit_when_the_parent_is_killed(start_prediction):
    parent = start_prediction(jobs=2, row_count=30)
    children = parent.children(recursive=True)
    assert len(children) >= 2
    parent.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, children)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_alive, children))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_ctrl_c_stops_a_prediction(start_prediction):
    process = start_prediction(jobs=1, row_count=2)
    process.send_signal(signal.SIGINT)
    assert len(process.stdout.readlines()) < 500
    assert process.wait(30) == 130
