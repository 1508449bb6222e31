"""The command line's messages, exit statuses and output streams. All speech is synthetic."""

import json
import logging
import shutil
import sys

import numpy as np
import pytest
from support import RATE, run_command, write_table, write_wav

from emovote import EmovoteError, api
from emovote.audio import load_audio
from emovote.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the command line in this process, which saves each case the imports."""
    monkeypatch.chdir(tmp_path)

    def call_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["emovote", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return call_main


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate nowhere --out run", "nowhere: no such file or"),
        ("evaluate . --out run", "no audio files"),
        ("evaluate TABLE --classes anger --out run", "only one class"),
        ("evaluate TABLE --set inner_fold=3 --out run", "Did you mean 'inner_folds'"),
        ("evaluate TABLE --set oops --out run", "NAME=VALUE"),
        ("evaluate TABLE --config clasic --out run", "Did you mean 'classic'"),
        ("evaluate TABLE --split none --out run", "Unknown split"),
        ("evaluate TABLE --split column --out run", "'fold' column"),
        ("evaluate TABLE --folds 1 --out run", "--folds"),
        ("evaluate TABLE --seed -1 --out run", "--seed"),
        ("evaluate TABLE --jobs 0 --out run", "--jobs"),
        ("evaluate TABLE --device gpu --out run", "Unknown device"),
        ("features TABLE --kind pitch --out f.csv", "Unknown kind"),
        ("evaluate TABLE --test TABLE --test TABLE --out run", "--test is given 2 times"),
        ("predict TABLE --channel 1 --channel=2", "--channel is given 2 times"),
        ("train TABLE --out model.onnx", "does not export ONNX"),
        ("predict TABLE --model=", "--model must be a path"),
        ("predict TABLE --textgrid=", "--textgrid must be a path"),
        ("evaluate TABLE --out=", "--out must be a path"),
        ("evaluate TABLE --config= --out run", "--config must be a path"),
        ("predict TABLE --resume", "--resume needs the output"),
        ("select nowhere", "not a run"),
        ("compare .", "not a run"),
        ("predict TABLE --model TABLE", "not an emovote model"),
    ],
)
def test_bad_input_gives_a_message_and_status_2(run, table, tmp_path, line, message):
    status, output, errors = run(*(table if word == "TABLE" else word for word in line.split()))
    assert (status, output) == (2, "")
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_escape_characters_in_labels_reach_neither_redirected_stream(run, rows, tmp_path):
    labelled_rows = [row | {"emotion": f"\x1b[31m{row['emotion']}"} for row in rows[:32:2]]
    corpus = write_table(tmp_path / "corpus.csv", [*labelled_rows, labelled_rows[0] | {"file": "\x1b[31mmissing.wav"}])
    arguments = ("--config", "quick", "--folds", 2, "--jobs", 1, "--out", "run")
    for line in (
        ("check", corpus),
        ("evaluate", corpus, "--classes", "x,y", *arguments),
        ("evaluate", corpus, *arguments),
    ):
        _, output, errors = run(*line)
        assert "[31m" in output + errors
        assert "\x1b" not in output + errors


def test_results_go_to_stdout_and_progress_to_stderr(table, tmp_path):
    process = run_command(
        "evaluate",
        table,
        "--config",
        "quick",
        "--map",
        "anger=high",
        "--map",
        "happiness=high",
        "--out",
        tmp_path,
        "--json",
    )
    assert json.loads(process.stdout) == {
        key: value
        for key, value in json.loads((tmp_path / "metrics.json").read_text()).items()
        if key != "format_version"
    }
    assert json.loads(process.stdout)["classes"] == ["high", "neutral", "sadness"]
    assert "Training: 4 of 4" in process.stderr


def test_every_command_prints_its_table(run, table, speech):
    def assert_output_contains(expected, *arguments):
        status, output, _ = run(*arguments)
        assert status == 0
        assert expected in output

    assert_output_contains("best-single (chosen on inner folds)", "evaluate", table, "--out", "run", "--jobs", 1)
    assert_output_contains("Nested UAR", "select", "run")
    assert_output_contains("rule:median", "compare", "run")
    assert_output_contains(
        "UAR by inner_folds",
        "sweep",
        table,
        "--config",
        "quick",
        "--vary",
        "inner_folds=2,3",
        "--out",
        "sweep",
        "--jobs",
        1,
    )
    assert_output_contains("Wrote 64 utterances", "features", table, "--out", "f.csv", "--jobs", 1)
    assert_output_contains("Cross-validated UAR", "train", table, "--config", "quick", "--out", "model", "--jobs", 1)
    assert_output_contains(",anger,0.", "predict", speech, "--model", "model")
    assert_output_contains("contours", "cache")
    assert run("predict", "nowhere.wav", "--model", "model")[0] == 2


@pytest.mark.parametrize(
    "line",
    [
        "predict speech.wav --model model --textgrid model",
        "predict speech.wav --model model --textgrid a.txt --audacity a.txt",
        "train mine/corpus.csv --config mine/recipe.toml --out mine/recipe.toml",
        "evaluate mine/corpus.csv --config mine/recipe.toml --out mine",
        "evaluate mine/corpus.csv --out mine",
        "features mine/corpus.csv --out mine/corpus.csv",
        "select run --out run/probabilities.safetensors",
    ],
)
def test_overwrite_never_destroys_an_input_or_a_users_file(run, model_file, ann_run, rows, speech, tmp_path, line):
    shutil.copy(model_file, "model")
    shutil.copy(speech, "speech.wav")
    shutil.copytree(ann_run.path, "run")
    (tmp_path / "mine").mkdir()
    shutil.copy(ann_run.path / "recipe.toml", "mine")
    write_table(tmp_path / "mine" / "corpus.csv", rows)
    expected_contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert run(*line.split(), "--overwrite")[0] == 2
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == expected_contents


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `file_column`, or `encoders`.", "Set --file-column, or --encoder."),
        ('Pass `overwrite=True` and `prior="equal"`.', "Pass --overwrite and --prior equal."),
        ('`pattern="{speaker}_*"`', "--pattern '{speaker}_*'"),
        ('`ignore_columns=["a", "b c"]`', "--ignore-column a --ignore-column 'b c'"),
        ('`classes=["a", "b"]`, `folds=3`', "--classes a,b, --folds 3"),
        ('`merge={"OLD": "NEW"}`', "--map OLD=NEW"),
        ('`overrides={"segmenter.speech_only": False}`', "--set segmenter.speech_only=false"),
        ("`label=COLUMN`", "--label COLUMN"),
        ("`inner_folds`, `weights=1`, `a.label`, `corpus`", "`inner_folds`, `weights=1`, `a.label`, `corpus`"),
    ],
)
def test_parameters_in_errors_and_log_records_become_flags(run, monkeypatch, message, expected):
    def log_and_raise(*arguments, **options):
        logging.getLogger("emovote.corpus").info(message)
        raise EmovoteError(message)

    monkeypatch.setattr(api, "check", log_and_raise)
    assert run("check", "corpus.csv") == (2, "", f"{expected}\nError: {expected}\n")


def test_a_terminal_shows_the_settings_doubt_values_and_empty_windows(run, speech, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    recording = write_wav(tmp_path / "talk.wav", np.pad(load_audio(speech), (0, 6 * RATE)))
    first, _ = api.predict(recording, window=5, prior="neutral=0.5", jobs=1)
    status, output, errors = run("predict", recording, "--window", 5, "--prior", "neutral=0.5", "--jobs", 1)
    speech_line, silence_line = output.splitlines()
    assert status == 0
    assert "Prior: anger 10%, disgust 10%, fear 10%, happiness 10%, neutral 50%, sadness 10%." in errors
    assert "Speaker baseline: estimated" in errors
    assert f"0.0-5.0 s  {first.label}{'?' * first.is_doubtful} (" in speech_line
    assert speech_line.endswith("arousal {arousal:+z.2f}, valence {valence:+z.2f}  no baseline".format(**first.values))
    assert silence_line.endswith(" s  no speech")
