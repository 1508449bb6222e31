"""Outputs never replace a user's file, and CSV values survive a round trip."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np
import pandas
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import ROOT

import emovote
from emovote import EmovoteError, api
from emovote.core.storage import files as atomic
from emovote.core.storage.output_guard import OutputGuard
from emovote.core.storage.output_paths import validate_outputs
from emovote.pipeline import cache
from emovote.report.escaping import escape_control_characters, escape_latex, escape_spreadsheet_formula, write_csv

RUN_FILES = ("probabilities.safetensors", "recipe.toml", "tables/results.csv")
RUN_ENTRY_NAMES = ("probabilities.safetensors", "recipe.toml", "tables", "figures")


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_file(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_run(text="first", files=RUN_FILES, overwrite=True):
    with OutputGuard(directories=["run"], overwrite=overwrite) as guard, guard.stage_directory(Path("run")) as staging:
        for name in files:
            create_file(staging / name, text)


def write_file(path, text="first", overwrite=True):
    with OutputGuard(files=[path], overwrite=overwrite) as guard:
        guard.write_file(Path(path), lambda staged_path: staged_path.write_text(text))


def read_run_contents():
    files = (path for path in Path("run").rglob("[!.]*") if path.is_file())
    return {path.relative_to("run").as_posix(): path.read_text() for path in files}


@pytest.mark.parametrize("other", ["a.csv", "./x/../a.csv", "A.CSV", "link.csv", "here/a.csv", "a.csv/plot.png"])
def test_two_outputs_never_share_a_path(other):
    Path("link.csv").symlink_to("a.csv")
    Path("here").symlink_to(".")
    with pytest.raises(EmovoteError, match=r"one path|would be written there too"):
        validate_outputs(files=["a.csv", None, other], overwrite=True)
    validate_outputs(files=["a.csv", None, "a.csv.png"], overwrite=False)


@pytest.mark.parametrize("output", ["model", "soft", "hard", "here/model"])
def test_an_output_is_never_an_input_under_any_name(output):
    create_file("model")
    Path("soft").symlink_to("model")
    Path("hard").hardlink_to("model")
    Path("here").symlink_to(".")
    others = ["emodb", "x" * 5000, "nul\0", np.zeros(3), None, b"model"]
    with pytest.raises(EmovoteError, match="also an input"):
        validate_outputs(files=[output], inputs=[*others, "model"], overwrite=True)
    validate_outputs(files=[output], inputs=others, overwrite=True)
    assert Path("model").read_text() == "mine"


def test_an_input_run_protects_its_files():
    write_run()
    create_file("run/selected.toml")
    validate_outputs(files=["run/selected.toml"], inputs=["run"], overwrite=True)
    for name in (*RUN_FILES, ".emovote-files.json"):
        with pytest.raises(EmovoteError, match="also an input"):
            validate_outputs(files=[f"run/{name}"], inputs=["run"], overwrite=True)
    Path("run/.emovote-files.json").unlink()
    with pytest.raises(EmovoteError, match="also an input"):
        validate_outputs(files=["run/probabilities.safetensors"], inputs=["run"], overwrite=True)


def test_an_output_directory_overlaps_no_input_or_other_output():
    write_run()
    create_file("run/corpus.csv")
    validate_outputs(
        files=["run/model"], directories=["run"], names=RUN_ENTRY_NAMES, inputs=["run/corpus.csv"], overwrite=True
    )
    for source in ("run", "run/recipe.toml", "run/tables/results.csv"):
        with pytest.raises(EmovoteError, match="also an input"):
            validate_outputs(directories=["run"], names=RUN_ENTRY_NAMES, inputs=[source], overwrite=True)
    for file in ("new/recipe.toml", "new/tables/results.csv"):
        with pytest.raises(EmovoteError, match="would be written there too"):
            validate_outputs(files=[file], directories=["new"], names=RUN_ENTRY_NAMES, overwrite=True)


def test_only_a_regular_file_is_replaced_and_only_with_overwrite():
    create_file("directory/file")
    os.mkfifo("pipe")
    Path("dangling").symlink_to("nowhere")
    for path, cause in [
        ("directory", "a directory"),
        ("pipe", "a pipe"),
        ("directory/file/x", "a file"),
        ("x" * 300, "long"),
    ]:
        with pytest.raises(EmovoteError, match=cause):
            validate_outputs(files=[path], overwrite=True)
    for path in ("directory/file", "dangling"):
        with pytest.raises(EmovoteError, match="`overwrite=True`"):
            write_file(path, overwrite=False)


@pytest.mark.parametrize("name", RUN_FILES)
@pytest.mark.parametrize("edited", [False, True])
def test_overwriting_never_replaces_a_users_file(name, edited):
    write_run(files=[file for file in RUN_FILES if edited or file != name])
    create_file(f"run/{name}")
    before, cause = read_run_contents(), "was changed after" if edited else "not written by emovote"
    if edited or "/" not in name:
        with pytest.raises(EmovoteError, match=cause):
            validate_outputs(directories=["run"], names=RUN_ENTRY_NAMES, overwrite=True)
    with pytest.raises(EmovoteError, match=cause):
        write_run("second")
    assert read_run_contents() == before


def test_overwriting_removes_only_unedited_managed_files():
    write_run(files=[*RUN_FILES, "1_a/figures/old.svg", "edited.csv"])
    create_file("run/edited.csv")
    create_file("run/tables/notes.csv")
    validate_outputs(directories=["run"], names=RUN_ENTRY_NAMES, overwrite=True)
    for text in ("second", "third"):
        write_run(text)
        assert read_run_contents() == dict.fromkeys(RUN_FILES, text) | {
            "edited.csv": "mine",
            "tables/notes.csv": "mine",
        }
    assert not Path("run/1_a").exists()


def test_a_run_of_the_first_releases_is_overwritten_unless_edited_later():
    for name in RUN_FILES:
        create_file(f"run/{name}", "old")
    create_file("outside")
    create_file("run/.emovote-files.json", json.dumps({"files": [*RUN_FILES, "../outside"], "finished": True}))
    modification_time = Path("run/recipe.toml").stat().st_mtime
    os.utime("run/recipe.toml", (modification_time, modification_time + 60))
    with pytest.raises(EmovoteError, match="was changed after"):
        write_run("new")
    os.utime("run/recipe.toml", (modification_time, modification_time + 1))
    write_run("new")
    assert read_run_contents() == dict.fromkeys(RUN_FILES, "new")
    assert Path("outside").exists()


def test_overwrite_replaces_a_file_only_if_emovote_wrote_it_and_it_is_unedited():
    write_file("old/a.csv")
    with pytest.raises(EmovoteError, match="Pass `overwrite=True`"):
        write_file("old/a.csv", overwrite=False)
    Path("old").rename("moved")
    write_file("moved/a.csv", "second")
    create_file("moved/empty.csv", "")
    write_file("moved/empty.csv")
    create_file("moved/a.csv", "secone")
    create_file("moved/b.csv", "second")
    for name, cause in (("a.csv", "was changed after"), ("b.csv", "is not on record")):
        with pytest.raises(EmovoteError, match=f"{name} exists and {cause}"):
            write_file(f"moved/{name}", "third")
    assert [Path("moved", name).read_text() for name in ("a.csv", "b.csv")] == ["secone", "second"]
    assert [path.name for path in Path("moved").glob(".*")] == [".emovote-outputs.json"]


def test_a_released_model_is_recognized_by_its_checksum():
    model_paths = sorted((ROOT / "tests" / "fixtures").rglob("*.emovote"))
    assert model_paths
    for model_path in model_paths:
        Path("model").write_bytes(model_path.read_bytes()[:-1] + b"\x55")
        with pytest.raises(EmovoteError, match="not even `overwrite=True`"):
            write_file("model")
        shutil.copyfile(model_path, "model")
        write_file("model")


@pytest.mark.parametrize("option", ["textgrid", "audacity", "plot"])
def test_overwrite_keeps_a_users_file_in_a_per_recording_directory(model_file, speech, option):
    for name in ("angry/a.wav", "sad/b.wav"):
        create_file(f"corpus/{name}")
        shutil.copyfile(speech, f"corpus/{name}")
    arguments = {"model": model_file, "jobs": 1, option: "corpus", "overwrite": True}
    for _ in range(2):
        emovote.predict("corpus", **arguments)
    (output,) = set(Path("corpus/sad").glob("b.*")) - {Path("corpus/sad/b.wav")}
    output.write_text("A transcript.")
    with pytest.raises(EmovoteError, match=f"{output.name} exists and was changed"):
        emovote.predict("corpus", **arguments)
    assert output.read_text() == "A transcript."


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_model_whose_path_is_taken_during_training_is_kept_under_another_name(table, monkeypatch, overwrite):
    from emovote.api import training

    train_model = training.train_model
    monkeypatch.setattr(training, "train_model", lambda experiment: create_file("m.emovote") or train_model(experiment))
    with pytest.raises(EmovoteError, match=r"m\.emovote was created .* m-2\.emovote"):
        emovote.train(table, "m.emovote", config="quick", split="none", jobs=1, overwrite=overwrite)
    assert Path("m.emovote").read_text() == "mine"
    assert len(emovote.load("m-2.emovote").classes) == 4


def test_a_run_whose_directory_is_taken_meanwhile_is_kept_under_another_name():
    with pytest.raises(EmovoteError, match="run-2"), OutputGuard(directories=["run"], overwrite=True) as guard:
        create_file("run/recipe.toml")
        with guard.stage_directory(Path("run")) as staging:
            create_file(staging / "recipe.toml", "result")
    assert (read_run_contents(), Path("run-2/recipe.toml").read_text()) == ({"recipe.toml": "mine"}, "result")


# Each process reserves its outputs and reports that. It writes them only when its stdin closes.
RACING_WRITER = """
import sys
from pathlib import Path
from emovote.core.storage.output_guard import OutputGuard
kind, name, text = sys.argv[1:]
paths = [Path("out", directory, name) for directory in "abc"] if kind == "shared_files" else [Path(name)]
try:
    with OutputGuard(**{kind: paths}, overwrite=True) as guard:
        print(flush=True)
        sys.stdin.read()
        if kind == "directories":
            with guard.stage_directory(paths[0]) as staging:
                (staging / "result").write_text(text)
        else:
            guard.write_files({path: lambda staged_path: staged_path.write_text(text) for path in paths})
except ValueError:
    sys.exit(2)
"""


def run_concurrent_writers(kind, names):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", RACING_WRITER, kind, name, str(index)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for index, name in enumerate(names)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
        process.stdout.close()
    return [process.wait(60) for process in processes]


@pytest.mark.parametrize("kind", ["files", "directories", "shared_files"])
def test_of_concurrent_processes_with_one_output_exactly_one_succeeds(kind):
    statuses = run_concurrent_writers(kind, ["result"] * 3)
    assert sorted(statuses) == [0, 2, 2]
    assert {path.read_text() for path in Path().rglob("result") if path.is_file()} == {str(statuses.index(0))}
    assert {path.suffix for path in Path().rglob(".*")} == {".json"}


def test_concurrent_processes_share_a_directory_without_losing_records():
    assert run_concurrent_writers("shared_files", "xyz") == [0, 0, 0]
    for path in [Path("out", directory, name) for directory in "abc" for name in "xyz"]:
        write_file(path, "replaced")
        assert path.read_text() == "replaced"


def test_per_recording_outputs_take_a_linear_number_of_file_system_calls(model_file, monkeypatch):
    model, stat, call_counts = emovote.load(model_file, jobs=1), os.stat, []

    def count_stat(*arguments, **options):
        call_counts[-1] += 1
        return stat(*arguments, **options)

    for file_count in (50, 200):
        for index in range(file_count):
            create_file(f"{file_count}/{index}.wav")
            create_file(f"{file_count}/{index}.TextGrid", "")
        call_counts.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", count_stat)
            emovote.predict(str(file_count), model=model, textgrid=str(file_count), overwrite=True)
    assert call_counts[1] < 4.5 * call_counts[0]


def test_a_read_only_cache_stops_no_run_and_cannot_be_cleared(table, cold_cache, monkeypatch, caplog):
    expected = api.features(table, kind="contours", jobs=1)
    for entry in sorted(cold_cache.rglob("*.entry"))[::2]:
        entry.unlink()
    entries = sorted(cold_cache.rglob("*"))

    def reject_in_cache(method):
        def call_method(path, *arguments, **options):
            if path.is_relative_to(cold_cache):
                raise OSError(errno.EROFS, "Read-only file system")
            return method(path, *arguments, **options)

        return call_method

    for name in ("write_bytes", "unlink"):  # permissions would not bind a superuser
        monkeypatch.setattr(Path, name, reject_in_cache(getattr(Path, name)))
    monkeypatch.setattr(cache, "_reserve_temporary_root", lambda: Path("temporary").absolute())
    assert api.features(table, kind="contours", jobs=1).equals(expected)
    assert caplog.text.count("is read-only") == 1
    with pytest.raises(EmovoteError, match=r"could not be cleared \(Read-only"):
        api.cache(clear=True)
    assert sorted(cold_cache.rglob("*")) == entries


def test_an_empty_path_is_an_error(table, speech):
    calls = [
        lambda: emovote.load(""),
        lambda: emovote.load(encoders=[""]),
        lambda: emovote.predict([speech, ""]),
        *(lambda name=name: emovote.predict(speech, **{name: ""}) for name in ("model", "out", "turns", "plot")),
        lambda: emovote.train(table, ""),
        lambda: emovote.train(table, base=""),
        lambda: emovote.evaluate(""),
        lambda: emovote.evaluate(table, ""),
        lambda: emovote.evaluate(table, model=""),
        lambda: emovote.check(""),
        lambda: emovote.select(""),
        lambda: emovote.compare(""),
    ]
    for call in calls:
        with pytest.raises(EmovoteError, match="empty string"):
            call()


def test_the_python_functions_take_the_commands_options(model_file, rows, speech):
    (expected,) = emovote.predict(speech, model=model_file)
    assert emovote.predict(speech, model=model_file, jobs=1, device="cpu") == [expected]
    for model in (model_file, emovote.load(model_file)):
        with pytest.raises(EmovoteError, match="`jobs` must be"):
            emovote.predict(speech, model=model, jobs=0)
        with pytest.raises(EmovoteError, match="gpu"):
            emovote.predict(speech, model=model, device="gpu")
    corpus = pandas.DataFrame(rows[:2])
    default, by_options, by_overrides = (
        api.features(corpus, kind="mfcc", jobs=1, **arguments)
        for arguments in ({}, {"options": {"normalize_level": True}}, {"overrides": {"normalize_level": True}})
    )
    assert by_overrides.equals(by_options)
    assert not by_overrides.equals(default)


def simulate_open_file(monkeypatch, name, attempts, error=None):
    """Make the next attempts to replace a file fail, by default as they do on Windows while it is open."""
    replace, remaining = Path.replace, iter(range(attempts))
    if error is None:
        error = PermissionError(13, "The file is being used by another process")
        error.winerror = 32

    def fail_replace(source, target):
        if target.name == name and next(remaining, None) is not None:
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_replace)
    monkeypatch.setattr(atomic, "_RETRY_SECONDS", (0, 0, 0))


def test_an_interrupted_overwrite_can_be_repeated(monkeypatch):
    write_run()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("emovote.core.storage.output_paths.validate_replaceable", lambda path: None)
        simulate_open_file(patch, "recipe.toml", 1, KeyboardInterrupt())
        write_run("second")
    assert set(read_run_contents().values()) == {"first", "second"}
    write_run("third", overwrite=False)
    assert read_run_contents() == dict.fromkeys(RUN_FILES, "third")


def test_replacing_a_briefly_open_file_is_retried(monkeypatch):
    create_file("a.csv")
    simulate_open_file(monkeypatch, "a.csv", 2)
    with atomic.write_atomically(Path("a.csv")) as temporary:
        create_file(temporary, "new")
    assert Path("a.csv").read_text() == "new"


def test_a_file_that_stays_open_is_named_before_anything_is_replaced(monkeypatch):
    write_run()
    simulate_open_file(monkeypatch, "results.csv", 100)
    for outputs in ({"files": ["run/tables/results.csv"]}, {"directories": ["run"], "names": RUN_ENTRY_NAMES}):
        with pytest.raises(EmovoteError, match=r"results\.csv: .*another program has it open"):
            validate_outputs(**outputs, overwrite=True)
    with pytest.raises(atomic.FileInUseError):
        write_run("second")
    assert read_run_contents() == dict.fromkeys(RUN_FILES, "first")


@given(st.floats(allow_nan=False, width=32))
@example(-8.5e-05)
@example(-np.inf)
def test_a_number_reads_back_however_it_was_formatted(value):
    forms = [value, np.float32(value), str(np.float32(value)), f"{value:+.8e}", f"{value:+.9g}"]
    write_csv(Path("a.csv"), [["number"], *([form] for form in forms)])
    column = pandas.read_csv("a.csv")["number"]
    assert column.dtype == float
    assert column.tolist() == pytest.approx([value] * len(forms), rel=1e-6)


@pytest.mark.parametrize("text", ["=1", "-1+1", "-1e5*A1", "-e5", "+1 ", " -1", "-1\n=2", "@a", "-inf()", "\t1", "-"])
def test_what_only_starts_like_a_number_stays_text(text):
    assert escape_spreadsheet_formula(text) == f"'{text}"


def test_line_breaks_in_a_label_stay_in_its_cell():
    labels = ["a\rb", "a\nb", "a\r\n", 'a,"b']
    write_csv(Path("a.csv"), [["count", "label"], *enumerate(labels)])
    assert pandas.read_csv("a.csv").to_dict("list") == {"count": [0, 1, 2, 3], "label": labels}


def test_no_character_breaks_a_figure_or_a_latex_table():
    all_characters = "".join(map(chr, range(0x10000)))
    printable = escape_control_characters(all_characters)
    assert ElementTree.fromstring(f"<text>{escape(printable)}</text>".encode()).text == printable
    assert escape_latex(all_characters[:0xA0]).isprintable()
    assert escape_control_characters("Ärger\x01\n怒") == "Ärger\\x01 怒"
