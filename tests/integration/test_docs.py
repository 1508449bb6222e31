"""Run the manual's commands, its code and the examples as written, on synthetic speech with reduced recipes."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from support import (
    RATE,
    ROOT,
    SMALL_OVERRIDES,
    add_ratings,
    encode_audio,
    read_csv,
    resample_to,
    run_command,
    write_table,
    write_wav,
)

from emovote.audio import load_audio
from emovote.cli.commands import app
from emovote.recipes.loading import load_recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LETTERS = {"anger": "W", "happiness": "F", "neutral": "N", "sadness": "T"}


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def working_directory(rows, tmp_path, monkeypatch):
    """Create the files that the manual names. A local `emodb` directory takes precedence over the download."""
    speakers = dict(zip(dict.fromkeys(row["speaker"] for row in rows), ("03", "08", "10", "09"), strict=True))
    for row in rows:
        take_id, samples = row["file"][-5], load_audio(row["file"])
        letter = "A" if (row["emotion"], take_id) in (("anger", "2"), ("anger", "3")) else LETTERS[row["emotion"]]
        write_wav(tmp_path / "emodb" / f"{speakers[row['speaker']]}a01{letter}{'abcd'[int(take_id)]}.wav", samples)
        write_wav(tmp_path / "recordings" / f"{row['speaker']}_{row['emotion']}_{take_id}.wav", samples)
    for row in rows[:16]:
        emotion_code = {"anger": 5, "happiness": 3, "neutral": 1, "sadness": 4}[row["emotion"]]
        sentence, repetition = divmod(int(row["file"][-5]), 2)
        name = f"03-01-0{emotion_code}-01-0{sentence + 1}-0{repetition + 1}-01.wav"
        write_wav(tmp_path / "ravdess" / name, resample_to(load_audio(row["file"]), 14_000))  # sped up: no duplicate
    write_table(tmp_path / "corpus.csv", rows)
    write_table(tmp_path / "ratings.csv", add_ratings(rows))
    call_samples = np.concatenate([np.pad(load_audio(row["file"]), RATE // 2) for row in rows[:3]])
    encode_audio(tmp_path / "call.m4a", call_samples, "ipod", "aac")
    turns = ("0.5 2.0 <NA> <NA> agent", "3.0 6.0 <NA> <NA> customer")
    (tmp_path / "call.rttm").write_text("".join(f"SPEAKER call 1 {turn} <NA> <NA>\n" for turn in turns))
    monkeypatch.chdir(tmp_path)

    def load_reduced_recipe(source, overrides):
        return load_recipe(source, SMALL_OVERRIDES.get(str(source), {}) | dict(overrides or {}))

    monkeypatch.setattr("emovote.api.experiment_setup.load_recipe", load_reduced_recipe)
    monkeypatch.setattr("emovote.pipeline.resources.cpu_count", lambda: 1)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page)], ids=get_page_id)
@pytest.mark.slow
def test_page_commands_and_code_run(page, working_directory, monkeypatch):
    # test_fault_tolerance.py starts a real cluster.
    monkeypatch.setattr("emovote.pipeline.resources._connect_to_cluster", nullcontext)
    namespace = {"__name__": "docs"}
    for language, text in read_code_blocks(page):
        if language == "python":
            exec(text, namespace)
        elif language == "toml" and page.name == "recipes.md":
            (working_directory / "mine.toml").write_text(text)
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True) or [""]
            if program == "emovote":
                assert not app(arguments, standalone_mode=False), line
            elif program == "python":
                assert (ROOT / arguments[0]).is_file(), line


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target), f"{name}#{anchor}"


def test_readme_links_to_every_page():
    readme, *pages = PAGES
    text = readme.read_text("utf-8")
    assert [path for path in map(get_page_id, pages) if f"({path})" not in text] == []


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example_runs(example, working_directory, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example.name, "corpus.csv"])
    runpy.run_path(str(example))
    assert float(re.search(r"UAR ([\d.]+)%", capsys.readouterr().out)[1]) > 40


def test_documented_plugin_installs_trains_and_predicts(table, speech, tmp_path):
    code, project, recipe = (text for _, text in read_code_blocks(ROOT / "docs" / "development" / "extending.md")[:3])
    (tmp_path / "plugin").mkdir()
    for name, text in (("plugin/nearest_mean.py", code), ("plugin/pyproject.toml", project), ("mine.toml", recipe)):
        (tmp_path / name).write_text(text)
    install = ["install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", "site", "./plugin"]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=tmp_path, check=True)
    with_plugin = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert (
        run_command("train", table, "--config", "mine.toml", "--out", "model", "--jobs", 1, **with_plugin).returncode
        == 0
    )
    run_command("predict", speech, "--model", "model", "--votes", "--out", "p.csv", **with_plugin)
    assert read_csv(tmp_path / "p.csv")[0]["nearest"] == "anger"
    assert "Unknown component 'nearest-mean'" in run_command("predict", speech, "--model", "model", cwd=tmp_path).stderr
