"""The annotation UI's routes and model adaptation, tested against real servers."""

import io
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from scipy.io import wavfile
from support import read_csv, resample_to, synthesize_tone, write_table, write_wav
from support.server import create_signed_in_client, run_server

import emovote
from emovote.api.arguments import read_corpora
from emovote.core.errors import EmovoteError
from emovote.evaluation.run_file import save_run
from emovote.inference.model import Model
from emovote.server.annotation.adapt_worker import adapt_model, train_adapted_model
from emovote.server.annotation.adaptation import get_labels, write_training_table
from emovote.server.annotation.corrections import CorrectionTable
from emovote.server.annotation.session import open_annotation_session


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture
def small_table(rows, tmp_path):
    """Four recordings, one of each class."""
    return write_table(tmp_path / "few.csv", rows[:16:4])


@contextmanager
def open_annotation_client(model, source, **options):
    with run_server(model, source, **options) as server, create_signed_in_client(server.page_url) as client:
        yield client


def wait_for_summary(client, is_ready):
    deadline = time.monotonic() + 120
    while not is_ready(summary := client.get("/v1/desk").json()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return summary


def get_queue(client, **parameters):
    return client.get("/v1/desk/queue", params={"order": "corpus", "limit": 200} | parameters).json()["recordings"]


def put_correction(client, recording, label, picked_by="random"):
    url = f"/v1/desk/recordings/{recording['row']}/correction"
    return client.put(url, params={"id": recording["id"]}, json={"cells": {"label": label}, "picked_by": picked_by})


def test_run_is_ordered_by_held_out_error_and_uncertainty(model, ann_run, tmp_path):
    probabilities = ann_run.probabilities(ann_run.fusions[0])
    misclassified_rows = set(np.flatnonzero(probabilities.argmax(1) != ann_run.labels))
    with open_annotation_client(model, ann_run.path, corrections=tmp_path / "c.csv") as client:
        by_error, by_uncertainty = get_queue(client, order="error"), get_queue(client, order="doubt")
        assert "unseen" in client.get("/v1/desk").json()["split"]
        assert {recording["speaker"] for recording in get_queue(client, search="FEMALE1 anger")} == {"female1"}
    assert (
        misclassified_rows
        and {recording["row"] for recording in by_error[: len(misclassified_rows)]} == misclassified_rows
    )
    assert probabilities.max(1)[[recording["row"] for recording in by_uncertainty]].tolist() == sorted(
        probabilities.max(1)
    )
    predicted = read_csv(ann_run.path / "predictions.csv")[by_error[0]["row"]]
    assert dict(by_error[0]["answer"]["votes"]) == {voter: predicted[voter] for voter in ann_run.recognizers}


def test_predictions_use_the_corpus_spelling_of_labels(model, rows, tmp_path):
    table_rows = [rows[0] | {"emotion": "Angry"}, rows[4] | {"emotion": "bored"}, rows[8] | {"file": "gone.wav"}]
    with open_annotation_client(model, write_table(tmp_path / "t.csv", table_rows)) as client:
        summary = wait_for_summary(client, lambda summary: summary["judged"] == 3)
        angry, bored, missing = get_queue(client, order="error")
        assert "no such file" in client.get("/v1/desk/recordings/2/audio").json()["detail"]
    assert summary["choices"] == ["Angry", "bored", "neutral", "happiness", "sadness"]
    (expected,) = model.predict(rows[0]["file"])
    assert dict(angry["answer"]["probabilities"])["Angry"] == pytest.approx(expected.probabilities["anger"])
    assert (bored["original"], missing["answer"]["error"]) == ({"label": "bored"}, "missing: there is no such file")


def test_annotation_works_before_prediction_and_displayed_rows_have_priority(model, speech, tmp_path, monkeypatch):
    table_rows = [{"file": speech, "start": index / 10_000, "end": 1.5} for index in range(2000)]
    predict_semaphore, stream = threading.Semaphore(0), model.stream

    def stream_when_released(utterances):
        predict_semaphore.acquire(timeout=60)
        return stream(utterances)

    monkeypatch.setattr(model, "stream", stream_when_released)
    with open_annotation_client(model, write_table(tmp_path / "many.csv", table_rows)) as client:
        (displayed,) = get_queue(client, offset=1234, limit=1)
        assert displayed["answer"] is None
        assert put_correction(client, displayed, "anger").json()["summary"]["reviewed"] == 1
        predict_semaphore.release(2)
        wait_for_summary(client, lambda summary: summary["judged"] >= 15)
        assert get_queue(client, show="reviewed")[0]["answer"]["label"]
        predict_semaphore.release(99)


def test_audio_contains_only_the_rows_time_range_and_channel(model, tmp_path):
    left, right = (
        np.concatenate([synthesize_tone(220), synthesize_tone(440)]),
        np.concatenate([synthesize_tone(330), synthesize_tone(660)]),
    )
    call = write_wav(
        tmp_path / "call.wav", np.stack([resample_to(left, 44_100), resample_to(right, 44_100)], 1), 44_100
    )
    table = write_table(tmp_path / "t.csv", [{"file": call, "start": 1.25, "end": 1.75, "channel": 2}])
    with open_annotation_client(model, table) as client:
        rate, samples = wavfile.read(io.BytesIO(client.get("/v1/desk/recordings/0/audio").content))
        invalid_row_statuses = [
            client.get(f"/v1/desk/recordings/{row}/audio").status_code for row in (1, -1, "call.wav")
        ]
    assert (rate, samples.dtype, len(samples)) == (16_000, np.int16, 8000)
    assert np.abs(np.fft.rfft(samples)).argmax() * 2 == 660
    assert invalid_row_statuses == [404, 404, 422]


def test_correction_is_validated_and_normalized_to_its_class(model, small_table):
    with open_annotation_client(model, small_table) as client:
        first, second, *_ = get_queue(client)
        for label in ("", " ", "x" * 61, "a\x00b", "anger;sadness", "#N/A", "?", "N/A"):
            assert put_correction(client, first, label).status_code == 422
        assert put_correction(client, first | {"id": second["id"]}, "anger").status_code == 409
        assert not small_table.with_name("few.corrections.csv").exists()
        assert put_correction(client, first, " SADNESS ").json()["recording"]["correction"] == {"label": "sadness"}
        assert put_correction(client, second, "Irony").json()["summary"]["choices"][-1] == "Irony"
        assert "two recordings each" in client.post("/v1/desk/adaptation").json()["detail"]
        assert client.get("/v1/desk/adaptation/model").status_code == 404


def test_corrections_path_rejects_inputs_and_unrelated_files(model, small_table, rows, tmp_path):
    other = write_table(tmp_path / "other.csv", rows[:2])
    (link := tmp_path / "link.csv").symlink_to(small_table)
    causes = {small_table: "also an input", link: "also an input", other: "not a table of corrections"}
    for path, cause in (causes | {tmp_path / "c.xlsx": "end in .csv"}).items():
        with pytest.raises(EmovoteError, match=cause):
            open_annotation_session(small_table, model, path, {})


def test_corrections_persist_with_concurrent_and_killed_servers(model, model_file, small_table):
    corpus_bytes = small_table.read_bytes()
    command = [sys.executable, "-m", "emovote", "serve", small_table, "--model", model_file, "--port", "0"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        open_annotation_client(model, small_table) as other,
    ):
        try:
            with create_signed_in_client(process.stdout.readline().split()[-1]) as killed_client:
                recordings = get_queue(killed_client)
                for recording, client in zip(recordings, [killed_client, other, other, killed_client], strict=True):
                    put_correction(client, recording, f"label {recording['row']}").raise_for_status()
        finally:
            process.kill()
    with open_annotation_client(model, small_table) as restarted:
        assert [recording["correction"] for recording in get_queue(restarted)] == [
            {"label": f"label {row}"} for row in range(4)
        ]
    assert small_table.read_bytes() == corpus_bytes


def write_corrections(path, utterances, picked_by):
    corrections = CorrectionTable(path)
    for utterance, order in zip(utterances, picked_by, strict=True):
        corrections.save(utterance, {"label": utterance.label, "picked_by": order})
    return path


def test_gain_is_reported_with_warnings(model, ann_run, tmp_path):
    two_classes = [utterance for utterance in ann_run.utterances if utterance.label in ("anger", "sadness")]
    table = write_corrections(tmp_path / "c.csv", two_classes[::2], ["doubt"] * 16)
    report = adapt_model(table, model, [], tmp_path / "m.emovote")
    systems = emovote.evaluate(table, base=model, jobs=1).metrics["systems"]
    gain, warnings = report["gain"], " ".join(report["cautions"])
    assert gain["after"] == systems["fusion:adapted"]["uar"]
    assert gain["interval"] is None and "SEEN" in gain["split"] and "too little" in report["verdict"]
    for phrase in ("biased sample", "Too few corrections", "4 speakers", "never predicts happiness, neutral"):
        assert phrase in warnings


@pytest.mark.parametrize("other_order", ["error", "random"])
def test_all_corrections_are_trained_on_but_only_random_ones_are_scored(other_order, model, ann_run, tmp_path):
    """The base model predicts the random rows correctly. The other rows have swapped labels."""
    swapped = {"anger": "sadness", "sadness": "anger"}
    utterances = [replace(utterance, speaker="") for utterance in ann_run.utterances if utterance.label in swapped]
    utterances[::4] = [replace(utterance, label=swapped[utterance.label]) for utterance in utterances[::4]]
    table = write_corrections(tmp_path / "c.csv", utterances, [other_order, "random", "random", "random"] * 8)
    report = adapt_model(table, model, [], tmp_path / "m.emovote")
    gain, warnings = report["gain"], " ".join(report["cautions"])
    expected = {"error": (24, 1.0), "random": (32, 0.75)}[other_order]
    assert (gain["tested"], gain["before"], gain["learned"]) == (*expected, 32)
    assert gain["interval"][0] <= gain["difference"] <= gain["interval"][1]
    assert "biased sample" not in warnings and "no speaker ID" in warnings


def test_before_is_the_served_model_with_all_its_classes_and_its_own_prior(model, ann_run, tmp_path):
    """The prior makes the served model predict neutral, although it separates the two reviewed classes."""
    prior = {"anger": 1e-30, "happiness": 1e-30, "neutral": 1.0, "sadness": 1e-30}
    served = Model(replace(model.stored, prior=prior), model.resources)
    utterances = [utterance for utterance in ann_run.utterances if utterance.label in ("anger", "sadness")][::2]
    assert {prediction.label for prediction in served.predict(utterances)} == {"neutral"}
    table = write_corrections(tmp_path / "c.csv", utterances, ["random"] * 16)
    gain = adapt_model(table, served, ["anger", "sadness"], tmp_path / "m.emovote")["gain"]
    assert (gain["before"], gain["correct_before"], gain["tested"]) == (0, 0, 16)
    assert gain["after"] == gain["correct_after"] / 16 > 0.8


@pytest.mark.parametrize(
    ("is_labelled", "expected_classes"),
    [(True, ["anger", "Happy", "sadness"]), (False, ["anger", "happiness", "neutral", "sadness"])],
)
def test_an_adapted_model_keeps_and_predicts_unreviewed_classes(is_labelled, expected_classes, model, rows, tmp_path):
    rows = [row | {"emotion": row["emotion"].replace("happiness", "Happy")} for row in rows]
    rows = [row for row in rows if row["emotion"] != "neutral"]
    corpus = write_table(tmp_path / "t.csv", rows if is_labelled else [{"file": row["file"]} for row in rows])
    session = open_annotation_session(corpus, model, None, {})
    labels_by_file = {str(row["file"]): row["emotion"] for row in rows}
    for index, utterance in list(enumerate(session.utterances))[::3]:
        if labels_by_file[utterance.file] != "Happy":
            session.set_correction(index, {"label": labels_by_file[utterance.file]}, "error")
    classes, _ = write_training_table(session, get_labels(session), tmp_path / "training.csv")
    report = adapt_model(tmp_path / "training.csv", model, classes, tmp_path / "m.emovote")
    adapted = emovote.load(tmp_path / "m.emovote", jobs=1)
    assert adapted.classes == expected_classes
    assert f"the served model decides on them: {expected_classes[1]}" in " ".join(report["cautions"])
    happy_files = [file for file, label in labels_by_file.items() if label == "Happy"][::4]
    assert [prediction.label for prediction in adapted.predict(happy_files)] == [expected_classes[1]] * 4


def test_only_random_reviews_move_the_prior(model, ann_run, tmp_path):
    anger, sadness = (
        [utterance for utterance in ann_run.utterances if utterance.label == label] for label in ("anger", "sadness")
    )
    table = write_corrections(tmp_path / "c.csv", anger[:10] + sadness[:6], ["random"] * 12 + ["error"] * 4)
    stored_model = train_adapted_model(table, model, ["neutral", "happiness"], model.resources)
    expected_counts = {"anger": 12.5, "happiness": 2.5, "neutral": 2.5, "sadness": 4.5}
    assert stored_model.prior == pytest.approx({name: count / 22 for name, count in expected_counts.items()})


def test_default_order_does_not_depend_on_the_predictions(model, ann_run, tmp_path):
    with open_annotation_client(model, ann_run.path, corrections=tmp_path / "c.csv") as client:
        default_order = client.get("/v1/desk/queue", params={"limit": 200}).json()["recordings"]
        assert default_order == get_queue(client, order="random") != get_queue(client, order="corpus")


@pytest.mark.parametrize("source_kind", ["corpus", "run"])
def test_served_recordings_need_a_token_on_loopback(source_kind, model, small_table, ann_run, tmp_path, monkeypatch):
    monkeypatch.delenv("EMOVOTE_TOKEN", raising=False)
    source = small_table if source_kind == "corpus" else ann_run.path
    with run_server(model, source, corrections=tmp_path / "c.csv") as server:
        assert server.page_url == f"{server.url}/?token={server.access.token}"
        with (
            create_signed_in_client(server.url) as anonymous,
            create_signed_in_client(server.page_url) as authenticated,
        ):
            for path in ("/", "/v1/desk", "/v1/desk/queue", "/v1/desk/recordings/0/audio"):
                assert (anonymous.get(path).status_code, authenticated.get(path).status_code) == (401, 200)


def test_ratings_are_reviewed_by_their_error_and_saved_for_train(model, ratings_run, tmp_path):
    save_run(ratings_run, tmp_path)
    values, limits = ratings_run.get_outputs(ratings_run.fusions[0]), ratings_run.rating_limits
    upper = np.minimum(values + ratings_run.interval_half_widths, np.maximum(limits[..., 1], values))
    lower = np.maximum(values - ratings_run.interval_half_widths, np.minimum(limits[..., 0], values))
    errors = np.nanmean(np.abs(values - ratings_run.y_true) / (upper - lower), 1)
    with open_annotation_client(model, tmp_path, corrections=tmp_path / "c.csv") as client:
        worst, *_ = get_queue(client, order="error")
        url, query = f"/v1/desk/recordings/{worst['row']}/correction", {"id": worst["id"]}
        for cells in ({}, {"arousal": "loud"}, {"arousal": "inf"}, {"arousal": "nan"}):
            assert client.put(url, params=query, json={"cells": cells}).status_code == 422
        saved = client.put(url, params=query, json={"cells": {"arousal": "-2,5", "valence": ""}}).json()
    assert worst["row"] == errors.argmax()
    assert all(low <= value <= high and low < high for _, value, low, high in worst["answer"]["values"])
    assert "for classes" in saved["summary"]["adaptation"]["obstacle"]
    (corpus,) = read_corpora([tmp_path / "c.csv"], {"target": ["arousal"]}, None)
    assert [utterance.ratings for utterance in corpus.utterances] == [{"arousal": -2.5}]
