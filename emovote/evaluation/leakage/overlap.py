"""Detection of speakers and recordings that occur both in training and in a test set."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from emovote.corpus.columns.values import is_missing
from emovote.corpus.datasets.known import KNOWN_CORPORA, detect_known_corpus
from emovote.corpus.files import split_audio_suffix
from emovote.corpus.records import Corpus, Utterance
from emovote.corpus.speakers import get_speaker_key, list_spellings
from emovote.evaluation.held_out_votes import Fold
from emovote.inference.serialization.provenance import Provenance
from emovote.pipeline.dataset import Dataset

SPEAKER_OVERLAP_DESCRIPTIONS = {
    False: "test speakers were unseen in training",
    True: "test speakers were SEEN in training, so new speakers will score lower",
    None: "speakers are not known, so test speakers may have been SEEN in training",
}
# A model stores only digests of speaker names. Those saved by 0.3.0 or earlier may include these missing-value markers.
_LEGACY_MISSING_MARKERS = ("unknown", "unk", "na", "n/a", "nan", "none", "null", "?", "-", "-1")
_NO_PROVENANCE = "too old to tell what it was trained on, so these recordings may have been SEEN in training"


class SpeakerId(NamedTuple):
    """A speaker's `name` within the known dataset `origin`, which is "" for any other corpus."""

    origin: str
    name: str


class SpeakerOverlap(NamedTuple):
    """Whether test speakers were `seen` in training (None if unknown), and the `description` that a run reports."""

    seen: bool | None
    description: str


def identify_dataset(corpus: Corpus) -> str:
    """Return the name of the known dataset that all files of `corpus` belong to, or an empty string."""
    stems = [_get_stem(utterance) for utterance in corpus.utterances]
    known_dataset = detect_known_corpus(stems)
    return corpus.dataset_name or (
        known_dataset.name if known_dataset and all(map(known_dataset.parse_stem, stems)) else ""
    )


def _identify_speakers(corpus: Corpus) -> dict[Utterance, SpeakerId]:
    """Identify each utterance's speaker. A known dataset's file names override the table's speaker column."""
    speakers = {
        utterance: SpeakerId(corpus.dataset_name, _get_listed_speaker(utterance, corpus))
        for utterance in corpus.utterances
    }
    stems = {utterance: _get_stem(utterance) for utterance in corpus.utterances}
    for known_dataset in KNOWN_CORPORA:
        if detect_known_corpus([stem for stem in stems.values() if known_dataset.scheme.fullmatch(stem)]):
            for utterance, stem in stems.items():
                fields = known_dataset.parse_stem(stem)
                if fields:
                    speakers[utterance] = SpeakerId(known_dataset.name, fields["speaker"])
    return speakers


def build_provenance(corpora: Sequence[Corpus], dataset: Dataset, train_indices: np.ndarray) -> Provenance:
    """Record the speakers and the recordings of `train_indices`, for a model file."""
    train_utterances, names = {dataset.utterances[index] for index in train_indices}, defaultdict(set)
    for corpus in corpora:
        for utterance, speaker in _identify_speakers(corpus).items():
            if utterance in train_utterances:
                names[speaker.origin].add(speaker.name)
                names[speaker.origin].add(get_speaker_key(speaker.name))
                if _get_listed_speaker(utterance, corpus) not in ("", speaker.name):  # identifies renamed files
                    names[f"a table of {speaker.origin}"].add(_get_listed_speaker(utterance, corpus))
    return Provenance.from_training_data(names, [dataset.recording_infos[index] for index in train_indices])


def detect_overlap(
    provenance: Provenance | None, corpora: Sequence[Corpus], dataset: Dataset, test_indices: np.ndarray
) -> SpeakerOverlap:
    """Check the utterances `test_indices` against a saved model's `provenance`: recordings first, then speakers."""
    if provenance is None:
        return SpeakerOverlap(None, f"it is {_NO_PROVENANCE}")
    seen_count = provenance.match_recordings([dataset.recording_infos[index] for index in test_indices]).sum()
    if seen_count:
        return SpeakerOverlap(
            True,
            f"{seen_count} of these {len(test_indices)} recordings were SEEN in training, so the score is too high",
        )
    speaker_by_utterance = {
        utterance: speaker for corpus in corpora for utterance, speaker in _identify_speakers(corpus).items()
    }
    speaker_overlap = _match_speaker_names(
        provenance, {speaker_by_utterance[dataset.utterances[index]] for index in test_indices}
    )
    if speaker_overlap.seen or provenance.is_complete:
        return speaker_overlap
    return SpeakerOverlap(None, f"it was adapted from a model that is {_NO_PROVENANCE}")


def _match_speaker_names(provenance: Provenance, speakers: set[SpeakerId]) -> SpeakerOverlap:
    named_speakers = [speaker for speaker in speakers if speaker.name]
    certain_count, possible_count = 0, 0
    for origin in {speaker.origin for speaker in named_speakers}:
        for spellings in (list_spellings(speaker.name) for speaker in named_speakers if speaker.origin == origin):
            certain_count += bool(provenance.match_speakers(spellings, origin).any())
            possible_count += bool(provenance.match_ambiguous_speakers(spellings, origin).any())
    matches = (
        f"{certain_count or possible_count} of these {len(named_speakers)} speakers have the names of training speakers"
    )
    if certain_count:
        return SpeakerOverlap(True, f"{matches}, and count as SEEN in training, so new speakers will score lower")
    if possible_count:
        return SpeakerOverlap(None, f"{matches}, and nobody can tell whether they are the same people")
    has_unknown_speakers = any(is_missing(speaker.name) for speaker in speakers) or any(
        provenance.match_speakers(_LEGACY_MISSING_MARKERS, origin).any() for origin in provenance.speakers
    )
    seen = False if provenance.has_all_speakers and not has_unknown_speakers else None
    return SpeakerOverlap(seen, SPEAKER_OVERLAP_DESCRIPTIONS[seen])


def _get_listed_speaker(utterance: Utterance, corpus: Corpus) -> str:
    """Return the speaker's name without the dataset prefix that `make_ids_unique` adds."""
    return utterance.speaker.removeprefix(f"{corpus.dataset_name} ")


def _get_stem(utterance: Utterance) -> str:
    return split_audio_suffix(PurePath(utterance.file).name)[0]


def are_speakers_seen(speakers: np.ndarray, folds: Sequence[Fold]) -> bool | None:
    """Return whether any fold has a speaker in both its training and test set, or None if speakers are unknown."""
    for fold in folds:
        if set(speakers[fold.test]) & set(speakers[fold.train]) - {""}:
            return True
    return None if any(map(is_missing, set(speakers))) else False


def describe_split(name: str, description: str, seen: bool | None, speaker_normalization: bool) -> dict[str, Any]:
    """Build `Run.split`."""
    if speaker_normalization:
        description += "; features were normalised with each test speaker's own mean"
    return {"name": name, "words": description, "speakers_seen": seen, "speaker_normalization": speaker_normalization}
