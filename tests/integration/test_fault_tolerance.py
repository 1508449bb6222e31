"""Fault tolerance: interruptions, damaged cache entries and full disks lose nothing and change no result."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster
from support import SMALL_OVERRIDES, write_table, write_wav

import emovote
from emovote import EmovoteError, api
from emovote.audio import load_audio
from emovote.features.acoustic import contours
from emovote.pipeline import resources
from emovote.pipeline.cache import Cache
from emovote.report.run import page

OPTIONS = {"overrides": SMALL_OVERRIDES["classic"], "folds": 2, "jobs": 1}
# Forks after the imports, so that every kill lands in the run's own work.
KILL_SCRIPT = """
import os, random, shutil, signal, sys, time
import emovote
corpus, directory = sys.argv[1:]
def run(name):
    os.environ["EMOVOTE_CACHE"] = f"{directory}/{name}-cache"
    emovote.evaluate(corpus, f"{directory}/{name}", overwrite=True, **OPTIONS)
run("first")
started = time.time(); run("whole"); duration = time.time() - started
random.seed(0)
for trial in range(20):
    if not (child := os.fork()):
        run(trial); os._exit(0)
    time.sleep(duration * (trial + random.random()) / 20)
    os.kill(child, signal.SIGKILL)
    print(os.WIFSIGNALED(os.waitpid(child, 0)[1]))
    run(trial)
"""


def read_results(directory):
    return [(directory / name).read_bytes() for name in ("predictions.csv", "metrics.json")]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def small_table(rows, tmp_path):
    return write_table(tmp_path / "small.csv", rows[:32:2])


@pytest.mark.slow
def test_twenty_kills_never_change_the_reruns_result(small_table, tmp_path):
    arguments = [sys.executable, "-c", f"OPTIONS = {OPTIONS}{KILL_SCRIPT}", small_table, tmp_path]
    assert subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.count("True") >= 10
    assert all(read_results(tmp_path / str(trial)) == read_results(tmp_path / "whole") for trial in range(20))


def test_an_unfinished_run_starts_again_without_overwrite(small_table, tmp_path, monkeypatch):
    replace = Path.replace

    def raise_interrupt(source, target):
        if Path(target).name == "recipe.toml":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", raise_interrupt)
        emovote.evaluate(small_table, tmp_path / "run", **OPTIONS)
    assert (emovote.evaluate(small_table, tmp_path / "run", **OPTIONS).path / "report.html").exists()


@pytest.mark.slow
def test_two_runs_share_a_cold_cache(small_table, cold_cache, tmp_path):
    arguments = [sys.executable, "-m", "emovote", "evaluate", small_table, "--jobs", "1", "--out"]
    runs = [subprocess.Popen([*arguments, tmp_path / name], stdout=subprocess.DEVNULL) for name in "ab"]
    assert [run.wait() for run in runs] == [0, 0]
    assert read_results(tmp_path / "a") == read_results(tmp_path / "b")


@pytest.mark.slow
def test_damaged_cache_entries_are_recomputed(small_table, cold_cache, tmp_path):
    emovote.evaluate(small_table, tmp_path / "a", **OPTIONS)
    for index, entry in enumerate(sorted(cold_cache.rglob("*.entry"))):
        content = entry.read_bytes()
        entry.write_bytes([b"", content[:-9], content[:-3] + b"bad"][index % 3])
    emovote.evaluate(small_table, tmp_path / "b", **OPTIONS)
    assert read_results(tmp_path / "a") == read_results(tmp_path / "b")


def test_the_cache_follows_content_and_settings(own_table, cold_cache, monkeypatch):
    computed, extract = [], contours.compute_contour_statistics
    monkeypatch.setattr(
        contours,
        "compute_contour_statistics",
        lambda *arguments, **options: computed.append(1) or extract(*arguments, **options),
    )
    before = api.features(own_table, kind="contours", jobs=1)
    file = Path(before["file"][0])
    stamp = file.stat()
    write_wav(file, load_audio(file)[::-1])
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = api.features(own_table, kind="contours", jobs=1)
    assert len(computed) == 65
    assert (after["contours_0"] != before["contours_0"]).tolist() == [True] + [False] * 63
    plain, level = (
        api.features(own_table, kind="mfcc", options={"normalize_level": on}, jobs=1) for on in (False, True)
    )
    assert not np.allclose(plain["mfcc_0"], level["mfcc_0"])


def test_features_on_disk_give_the_result_of_features_in_memory(small_table, tmp_path, monkeypatch, cold_cache):
    emovote.evaluate(small_table, tmp_path / "a", **OPTIONS)
    shutil.rmtree(cold_cache / "entries" / "supervector")
    monkeypatch.setattr("emovote.pipeline.dataset._MAX_SECONDS_IN_MEMORY", 0)
    monkeypatch.setattr("emovote.pipeline.dataset._MAX_VALUES_IN_MEMORY", 0)
    emovote.evaluate(small_table, tmp_path / "b", **OPTIONS)
    assert read_results(tmp_path / "a") == read_results(tmp_path / "b")


def test_the_cache_respects_its_limit_and_clears_only_its_entries(small_table, cold_cache, monkeypatch):
    monkeypatch.setenv("EMOVOTE_CACHE_GB", str(100_000 / 2**30))
    emovote.evaluate(small_table, **OPTIONS)
    assert 0 < sum(part["bytes"] for part in api.cache()["parts"].values()) <= 100_000
    user_files = [cold_cache / "entries" / "mfcc" / name for name in ("notes.txt", "diary.entry", f"{32 * 'a'}.entry")]
    for file in user_files:
        file.write_text("mine")
    api.cache(clear=True)
    assert sorted(cold_cache.glob("entries/*/*")) == sorted(user_files)


def test_the_least_recently_used_entry_is_pruned_first(tmp_path):
    cache = Cache(tmp_path, 2000)
    for key in "abc":
        cache.put("part", 32 * key, {"values": np.zeros(80)})
        time.sleep(0.02)
    cache.get("part", 32 * "a")
    cache.prune()
    assert [cache.has_entry("part", 32 * key) for key in "abc"] == [True, False, True]


def test_a_full_disk_leaves_earlier_results_intact(small_table, tmp_path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    emovote.evaluate(small_table, tmp_path / "out" / "run", **OPTIONS)
    model = emovote.train(small_table, tmp_path / "out" / "model", **OPTIONS)
    before = read_files(tmp_path / "out")
    monkeypatch.setattr(page, "write_report", raise_disk_full)
    with pytest.raises(EmovoteError, match=r"run: .*No space left"):
        emovote.evaluate(small_table, tmp_path / "out" / "run", seed=1, overwrite=True, **OPTIONS)
    monkeypatch.setattr(Path, "write_bytes", lambda path, content: raise_disk_full(path.write_text("half")))
    with pytest.raises(EmovoteError, match=r"model: .*No space left"):
        model.save(tmp_path / "out" / "model")
    with pytest.raises(EmovoteError, match=r"No space left.*EMOVOTE_CACHE"):
        emovote.evaluate(small_table, seed=2, **OPTIONS)
    assert read_files(tmp_path / "out") == before


def test_out_replaces_nothing_without_overwrite_and_keeps_a_users_files(small_table, tmp_path):
    emovote.evaluate(small_table, tmp_path / "run", **OPTIONS)
    (tmp_path / "run" / "figures" / "mine.txt").write_text("mine")
    for directory, message in (
        (tmp_path / "run", "an earlier result"),
        (tmp_path, "other files"),
        (small_table, "also an input"),
    ):
        with pytest.raises(EmovoteError, match=message):
            emovote.evaluate(small_table, directory, **OPTIONS)
    emovote.evaluate(small_table, tmp_path / "run", config="quick", overwrite=True, jobs=1)
    assert (tmp_path / "run" / "figures" / "mine.txt").read_text() == "mine"
    assert not (tmp_path / "run" / "figures" / "disagreement.svg").exists()


def test_a_dead_worker_gives_a_clear_error():
    with resources.open_resources(jobs=2) as pool, pytest.raises(EmovoteError, match="worker process died"):
        pool.map(os._exit, [(1,), (1,)], "processes")


@pytest.mark.slow
def test_a_cluster_gives_the_local_result_even_when_a_worker_is_killed(table, tmp_path, monkeypatch):
    emovote.evaluate(table, tmp_path / "local", **OPTIONS | {"folds": 4})
    monkeypatch.setenv("EMOVOTE_CACHE", str(tmp_path / "cache"))
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, local_directory=tmp_path
    )
    with cluster, Client(cluster) as client:
        worker_pids = list(client.run(os.getpid).values())

        def terminate_worker(label, done, total):
            if done == 1 and worker_pids:  # once while extracting, and once while training
                os.kill(worker_pids.pop(), signal.SIGKILL)

        monkeypatch.setattr(contours, "_compute_functionals", None)  # nothing may be extracted in this process
        monkeypatch.setattr("emovote.core.runtime.progress.report_progress", terminate_worker)
        emovote.evaluate(table, tmp_path / "cluster", scheduler=cluster.scheduler_address, **OPTIONS | {"folds": 4})
    assert not worker_pids
    assert read_results(tmp_path / "cluster") == read_results(tmp_path / "local")


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("emovote.audio.dsp.augmentation.VERSION", -1),
        ("emovote.core.runtime.versions._get_version", lambda library: "0.0.1"),
    ],
)
def test_another_version_of_an_effect_or_a_library_is_another_entry(
    small_table, cold_cache, monkeypatch, target, value
):
    def count_entries():
        emovote.evaluate(small_table, config="quick", overrides={"augment": ["faster"]}, folds=2, jobs=1)
        return api.cache()["parts"]["contours"]["entries"]

    before = count_entries()
    assert count_entries() == before
    monkeypatch.setattr(target, value)
    assert count_entries() > before
