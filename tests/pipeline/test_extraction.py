"""Extraction: results grouped by recording, extractors that receive segments, and reading cached features."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import RATE, write_wav

from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.corpus.records import Utterance
from emovote.features import BaseExtractor
from emovote.pipeline import dataset, feature_store
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.extractor import identify_segment
from emovote.pipeline.resources import open_resources
from emovote.pipeline.variants import TrainingVariants
from emovote.recipes.recipe import Step

# A multiple of the 32 ms frame, so that a shifted sentence keeps its samples.
SHIFT_SECONDS = 1.024


class SampleCount(BaseExtractor):
    def extract(self, samples):
        return np.array([len(samples)])


class SegmentTimes(BaseExtractor):
    cache_inputs = ("samples", "times")

    def extract_segment(self, segment):
        return np.array([segment.start, segment.end, len(segment.samples) / RATE])


class TableLookup(BaseExtractor):
    cache_inputs = ("utterance",)

    def extract_segment(self, segment):
        return np.array([float(segment.utterance.columns["age"])])


@pytest.fixture
def create_extraction(monkeypatch, cold_cache):
    def create(extractor_type, cached=True):
        monkeypatch.setattr(Step, "component_class", extractor_type)
        step = Step("test", extractor_type.__name__, {})
        with open_resources(1, "cpu") as resources:
            return Extraction.from_steps(Segmentation(), TrainingVariants(), [step], resources, cached=cached)

    return create


@pytest.fixture
def shifted_utterances(speech, tmp_path):
    """One sentence at two different times."""
    utterances = []
    for shift_count in (1, 2):
        samples = np.pad(load_audio(speech), (shift_count * round(SHIFT_SECONDS * RATE), RATE))
        path = str(write_wav(tmp_path / f"{shift_count}.wav", samples))
        utterances.append(Utterance(path, path))
    return utterances


def test_results_are_grouped_by_recording_while_batches_span_recordings(create_extraction, speech, monkeypatch):
    sentence, batch_sizes = np.pad(load_audio(speech), RATE // 2), []
    monkeypatch.setattr(SampleCount, "extract_batch", lambda _, batch: batch_sizes.append(len(batch)) or list(batch))
    sentence_counts = [2, 0, 12, 3, 1]
    utterances = [Utterance(str(count), "", audio=(np.tile(sentence, count), RATE)) for count in sentence_counts]
    extraction = create_extraction(SampleCount, cached=False)
    results = [
        (row.utterance.id, len(list(row)), row.info.seconds) for row in extraction.extract_recordings(utterances)
    ]
    assert results == [(str(count), count, count * len(sentence) / RATE) for count in sentence_counts]
    assert (len(batch_sizes), sum(batch_sizes)) == (2, 18)
    assert batch_sizes[0] > sentence_counts[0]
    # A caller may leave a recording's segments unread.
    first_segments = [next(iter(recording), None) for recording in extraction.extract_recordings(utterances)]
    assert [segment and segment.info.start < 1 for segment in first_segments] == [True, None, True, True, True]


def test_times_enter_the_cache_key_of_an_extractor_that_declares_them(create_extraction, shifted_utterances):
    for _ in range(2):  # the second pass reads the cache
        data = Dataset.extract(shifted_utterances, create_extraction(SegmentTimes))
        early, late = data.features["test"]
        assert late - early == pytest.approx([SHIFT_SECONDS, SHIFT_SECONDS, 0], abs=1e-5)
        assert early[1] - early[0] == pytest.approx(early[2], abs=1e-5)
    first, second = data.segments
    assert first.info.digest == second.info.digest
    assert identify_segment(first) != identify_segment(second)  # the key of a cached transform


def test_an_extractor_of_samples_shares_one_entry_between_times(create_extraction, shifted_utterances, cold_cache):
    Dataset.extract(shifted_utterances, create_extraction(SampleCount))
    assert len(list(cold_cache.glob("entries/SampleCount/*.entry"))) == 1


@pytest.mark.parametrize("cached", [False, True])
def test_an_extractor_receives_the_utterance(create_extraction, speech, cached):
    utterance = Utterance("a", str(speech), columns={"age": "30"})
    utterances = [utterance, replace(utterance, columns={"age": "45"})]
    extraction = create_extraction(TableLookup, cached)
    if cached:
        features = Dataset.extract(utterances, extraction).features["test"]
    else:
        features = [row.features["test"] for rows in extraction.extract_recordings(utterances) for row in rows]
    assert np.ravel(features).tolist() == [30, 45]


def test_unknown_cache_inputs_are_rejected(create_extraction, monkeypatch):
    monkeypatch.setattr(SegmentTimes, "cache_inputs", ("time",))
    with pytest.raises(EmovoteError, match=r"SegmentTimes: cache_inputs must list .* got \('time',\)"):
        create_extraction(SegmentTimes)


def test_indexing_features_on_disk_never_decodes_audio(create_extraction, shifted_utterances, cold_cache, monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_VALUES_IN_MEMORY", 0)
    data = Dataset.extract(shifted_utterances, create_extraction(SegmentTimes))
    shutil.rmtree(cold_cache / "entries" / "SegmentTimes")
    features = data.features["test"]  # restores the entries
    monkeypatch.setattr(feature_store, "SegmentReader", None)
    assert features[:].shape == (2, 3)
    shutil.rmtree(cold_cache / "entries" / "SegmentTimes")
    with pytest.raises(EmovoteError, match=r"1\.wav: its features were deleted from the cache"):
        features[0]
