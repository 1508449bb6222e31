import json
import shutil
from pathlib import Path

import numpy as np
from support import RATE, run_command, synthesize_tone, write_table, write_wav

import emovote
from emovote.audio import load_audio


def list_findings(corpus):
    return sorted(
        (finding.kind, *(Path(file).stem for file in finding.files))
        for finding in emovote.check(corpus, jobs=1).findings
    )


def test_a_valid_corpus_is_counted_and_has_no_findings(table):
    process = run_command("check", table, "--json", "--jobs", 1)
    result = json.loads(process.stdout)
    assert (process.returncode, result["findings"], result["formats"]) == (0, [], {"pcm_s16le, 16000 Hz, 1 ch": 64})
    assert result["speakers"]["male1"] == {"anger": 4, "happiness": 4, "neutral": 4, "sadness": 4}


def test_each_damaged_file_is_named(own_table):
    def get_path(name):
        return own_table.parent / f"male1_{name}.wav"

    get_path("anger_0").write_bytes(get_path("anger_0").read_bytes()[:20_001])
    write_wav(get_path("anger_1"), 20 * load_audio(get_path("anger_1")))
    write_wav(get_path("anger_2"), np.zeros(RATE))
    write_wav(get_path("anger_3"), load_audio(get_path("anger_3"))[3000:3320])
    get_path("happiness_0").write_text("<html>")
    shutil.copy(get_path("neutral_0"), get_path("neutral_1"))
    shutil.copy(get_path("neutral_2"), get_path("sadness_0"))
    assert list_findings(own_table) == [
        ("clipped", "male1_anger_1"),
        ("conflicting labels", "male1_neutral_2", "male1_sadness_0"),
        ("duplicate", "male1_neutral_0", "male1_neutral_1"),
        ("silent", "male1_anger_2"),
        ("too short", "male1_anger_3"),
        ("truncated", "male1_anger_0"),
        ("unreadable", "male1_happiness_0"),
    ]
    process = run_command("check", own_table, "--jobs", 1)
    assert process.returncode == 1
    assert "Copy or export the file again" in process.stdout


def test_a_tiny_class_is_named_and_spellings_of_one_id_are_one_speaker(rows, tmp_path):
    rows = [row for row in rows if row["emotion"] != "anger" or row["file"].endswith("_0.wav")]
    for row in rows:
        row["speaker"] = {"male1": "3", "male2": "03"}.get(row["speaker"], row["speaker"])
    table = write_table(tmp_path / "t.csv", rows)
    assert list_findings(table) == [("tiny class",)]
    assert list(emovote.check(table, jobs=1).speakers) == ["03", "female1", "female2"]


def test_unlabelled_audio_is_checked_too(speech, tmp_path):
    for name in ("a", "b"):
        shutil.copy(speech, tmp_path / f"{name}.wav")
    write_wav(tmp_path / "hum.wav", synthesize_tone(100, 2))
    assert list_findings(tmp_path) == [("duplicate", "a", "b"), ("no speech", "hum")]
    assert "3 usable utterances, no labels" in run_command("check", tmp_path, "--jobs", 1).stdout


def test_the_known_issues_of_real_corpora_are_found(shared, tmp_path):
    patterns = {
        "cremad": ["audio/1076_MTI*", "audio/1040_ITH*", "audio/1013_WSI*", "audio/1017_IWW*", "audio/1006_TIE*"]
    }
    patterns["ravdess"] = ["Actor_07/03-01-03*"]
    findings = []
    for name, globs in patterns.items():
        (tmp_path / name).mkdir()
        for file in (file for pattern in globs for file in (shared / name).glob(pattern)):
            shutil.copy(file, tmp_path / name)
        findings += [
            finding for finding in list_findings(tmp_path / name) if finding[0] not in ("tiny class", "clipped")
        ]
    assert findings == [
        ("conflicting labels", "1006_TIE_HAP_XX", "1006_TIE_NEU_XX"),
        ("conflicting labels", "1013_WSI_DIS_XX", "1013_WSI_SAD_XX"),
        ("conflicting labels", "1017_IWW_ANG_XX", "1017_IWW_FEA_XX"),
        ("misnamed", "1040_ITH_SAD_X"),
        ("silent", "1076_MTI_SAD_XX"),
        ("duplicate", "03-01-03-01-02-01-07", "03-01-03-01-02-02-07"),
    ]
