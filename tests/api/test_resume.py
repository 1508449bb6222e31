"""An interrupted `predict` loses nothing: a batch resumes, and a stream ends normally. All speech is synthetic."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import RATE, read_csv, write_wav

import emovote
from emovote import EmovoteError
from emovote.api.batch import Batch
from emovote.audio import load_audio

TRIAL_COUNT = 24
# Forks after the imports. A child kills itself at a seeded line event in the modules that write the outputs.
KILL_AND_RESUME = """
import os, random, shutil, signal, sys
import emovote
model, trial_count = emovote.load(sys.argv[1], jobs=1), int(sys.argv[2])
TRACED_FILES = ("batch.py", "journal.py", "output_guard.py", "locks.py")

def predict(directory, **options):
    names = {"out": "rows.csv", "summary": "summary.jsonl", "report": "page.html"}
    names |= {"textgrid": "grids", "audacity": "grids"}
    outputs = {option: f"{directory}/{name}" for option, name in names.items()}
    emovote.predict("audio", model=model, votes=True, collect=False, **outputs, **options)

def predict_traced(directory, kill_index, **options):
    event_count = 0
    def trace_line(frame, event, argument):
        nonlocal event_count
        event_count += 1
        if event_count == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace_line
    sys.settrace(lambda frame, *_: trace_line if frame.f_code.co_filename.endswith(TRACED_FILES) else None)
    predict(directory, **options)
    sys.settrace(None)
    return event_count

event_count = predict_traced("expected", None)
predict("earlier", min_confidence=0.9)
rng = random.Random(0)
for trial in range(trial_count):
    overwrite = trial % 3 == 0
    if overwrite:
        shutil.copytree("earlier", str(trial))
    kill_indices = [int(event_count * (trial + rng.random()) / trial_count) + 1, rng.randrange(event_count)]
    for attempt, kill_index in enumerate(kill_indices[: 1 + trial % 2]):
        if not (child := os.fork()):
            predict_traced(trial, kill_index, overwrite=overwrite, resume=attempt > 0)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    predict(trial, overwrite=overwrite, resume=True)
"""


@pytest.fixture(autouse=True)
def audio_directory(table, tmp_path, monkeypatch):
    """Four recordings of two segments each, and an unreadable file."""
    monkeypatch.chdir(tmp_path)
    clips = [load_audio(path) for path in sorted(table.parent.glob("*.wav"))[::8]]
    for index in range(4):
        write_wav(Path(f"audio/{index // 2}/{index}.wav"), np.r_[clips[index], np.zeros(RATE), clips[index + 4]])
    Path("audio/1/2-unreadable.wav").write_text("not audio")


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def interrupt_batch(row_count=3, inputs="audio", **arguments):
    row_indices = iter(range(row_count - 1))

    def count_row(prediction):
        if next(row_indices, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        emovote.predict(inputs, on_result=count_row, **arguments)


@pytest.mark.slow
def test_a_batch_killed_at_any_point_and_resumed_gives_the_uninterrupted_outputs(model_file):
    line = [sys.executable, "-c", KILL_AND_RESUME, model_file, str(TRIAL_COUNT)]
    statuses = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert set(statuses) <= {"0", str(-signal.SIGKILL)}
    assert statuses.count(str(-signal.SIGKILL)) >= TRIAL_COUNT
    expected = read_tree("expected")
    assert len([path for path in expected if not path.name.startswith(".")]) == 3 + 2 * 4
    for trial in range(TRIAL_COUNT):
        assert read_tree(str(trial)) == expected, trial


def test_a_journal_cut_at_any_byte_resumes(ratings_model_file):
    arguments = {"model": emovote.load(ratings_model_file, jobs=1), "votes": True}
    expected = emovote.predict("audio", "expected/rows.jsonl", **arguments)
    interrupt_batch(5, out="partial/rows.jsonl", **arguments)
    for trial, fraction in enumerate(np.random.default_rng(0).uniform(0.2, 1, 4)):
        (journal,) = Path(shutil.copytree("partial", str(trial))).glob(".*.journal")
        os.truncate(journal, int(fraction * journal.stat().st_size))
        assert emovote.predict("audio", f"{trial}/rows.jsonl", resume=True, **arguments) == expected
        assert read_tree(str(trial)) == read_tree("expected")


@pytest.mark.parametrize("outputs", [{"out": "a.csv"}, {"summary": "a.csv"}, {"audacity": "labels"}])
def test_resume_reads_no_completed_recording_again(model, outputs):
    interrupt_batch(model=model, timeline=True, **outputs)
    with pytest.raises(EmovoteError, match=r"exists\. Pass `resume=True`"):
        emovote.predict("audio", model=model, timeline=True, **outputs)
    completed_path = Path("audio/0/0.wav")
    status = completed_path.stat()
    completed_path.write_bytes(bytes(status.st_size))
    os.utime(completed_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    predictions = emovote.predict("audio", model=model, timeline=True, resume=True, **outputs)
    assert [prediction.is_predicted for prediction in predictions] == [True] * 4 + [False] + [True] * 4


def test_resume_rejects_another_model_other_options_and_changed_inputs(model, ratings_model_file):
    arguments = {"inputs": "audio", "model": model, "out": "out/rows.csv", "summary": "out/summary.csv"}
    interrupt_batch(**arguments)
    partial_result = read_tree("out")
    changes = [
        ({"model": ratings_model_file}, "another model"),
        ({"min_confidence": 0.5}, "min_confidence was 0.0 and is now 0.5"),
        ({"votes": True}, "votes was False"),
        ({"pause": 2}, "pause was None"),
        ({"prior": "neutral=0.7"}, "prior was None"),
        ({"channel": 1}, "channel was None"),
        ({"summary": None, "timeline": True}, "summary was summary.csv"),
        ({"inputs": "audio/0"}, "other inputs"),
    ]
    for change, message in changes:
        with pytest.raises(EmovoteError, match=message):
            emovote.predict(**arguments | change, resume=True, overwrite=True)
    shutil.copy("audio/0/1.wav", "audio/0/0.wav")
    with pytest.raises(EmovoteError, match=r"0\.wav has changed"):
        emovote.predict(**arguments, resume=True)
    assert read_tree("out") == partial_result
    emovote.predict(**arguments, overwrite=True)
    assert len(read_csv(Path("out/rows.csv"))) == 9


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_an_edited_partial_result_is_kept(model, option):
    interrupt_batch(model=model, out="rows.csv")
    edited_text = Path("rows.csv").read_text() + "my note\n"
    Path("rows.csv").write_text(edited_text)
    with pytest.raises(EmovoteError, match=r"rows\.csv exists"):
        emovote.predict("audio", "rows.csv", model=model, **{option: True})
    assert Path("rows.csv").read_text() == edited_text


def test_an_interrupted_overwrite_keeps_the_earlier_result_until_it_is_resumed(model):
    emovote.predict("audio/0", "rows.csv", model=model)
    interrupt_batch(model=model, out="rows.csv", overwrite=True)
    assert len(read_csv(Path("rows.csv"))) == 2
    emovote.predict("audio", "rows.csv", model=model, resume=True)
    assert len(read_csv(Path("rows.csv"))) == 5
    emovote.predict("audio", "rows.csv", model=model, resume=True, collect=False, on_start=pytest.fail)
    with pytest.raises(EmovoteError, match="Pass `overwrite=True`"):
        emovote.predict("audio/0", "rows.csv", model=model, resume=True)


def test_a_second_command_is_rejected_while_a_batch_runs(model):
    def start_second_command(columns):
        with pytest.raises(EmovoteError, match="another emovote command"):
            emovote.predict("audio", "rows.csv", model=model, resume=True, overwrite=True)

    emovote.predict("audio", "rows.csv", model=model, on_start=start_second_command)
    assert len(read_csv(Path("rows.csv"))) == 5


def test_a_full_disk_names_the_output_and_the_batch_resumes(model):
    resource = pytest.importorskip("resource")
    limits, publish_outputs = resource.getrlimit(resource.RLIMIT_FSIZE), Batch.publish_outputs

    def limit_file_size(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))

    expected = emovote.predict("audio", model=model, timeline=True)
    arguments = {"model": model, "out": "rows.csv", "textgrid": "grids", "resume": True}
    try:
        with pytest.raises(EmovoteError, match=r"^rows\.csv: could not be written"):
            emovote.predict("audio", **arguments, on_start=lambda columns: limit_file_size(2000))
        limit_file_size(limits[0])
        with pytest.MonkeyPatch.context() as patch, pytest.raises(EmovoteError, match=r"0\.TextGrid: could not be"):
            patch.setattr(Batch, "publish_outputs", lambda *args: limit_file_size(100) or publish_outputs(*args))
            emovote.predict("audio", **arguments)
    finally:
        limit_file_size(limits[0])
    assert emovote.predict("audio", **arguments) == expected


@pytest.mark.parametrize(("signal_number", "options"), [(signal.SIGINT, ["--timeline"]), (signal.SIGTERM, [])])
def test_a_signal_ends_a_stream_normally_with_all_outputs(model, model_file, signal_number, options):
    emovote.predict("audio/0/1.wav", "rows.csv", model=model)
    expected = emovote.predict("audio/0/0.wav", model=model, timeline=True)
    outputs = ["--out", "rows.csv", "--summary", "summary.jsonl", "--report", "page.html", "--textgrid", "a.TextGrid"]
    line = [sys.executable, "-m", "emovote", "predict", "-", "--model", model_file, "--overwrite", *outputs, *options]
    content = bytearray(Path("audio/0/0.wav").read_bytes())
    content[40:44] = b"\xff" * 4  # a recorder does not know the length
    with subprocess.Popen(line, stdin=subprocess.PIPE) as process:
        process.stdin.write(content)  # more than a pipe holds, so the command is reading when this returns
        process.stdin.flush()
        process.send_signal(signal_number)
        assert process.wait(60) == 0
    rows = read_csv(Path("rows.csv"))
    assert [(row["file"], row["label"]) for row in rows] == [("stdin", segment.label) for segment in expected]
    assert float(rows[-1]["end"]) == pytest.approx(expected[-1].end, abs=0.05)
    assert json.loads(Path("summary.jsonl").read_text())["talk_seconds"] > 1
    assert all(expected[0].label in Path(name).read_text("utf-8") for name in ("page.html", "a.TextGrid"))
    assert [path.name for path in Path().glob(".*")] == [".emovote-outputs.json"]
