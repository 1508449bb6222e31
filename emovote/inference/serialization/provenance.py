"""Fingerprints of a model's training data, for leakage checks. They contain no names, paths or audio."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from emovote.audio.copies import find_known
from emovote.audio.segmentation.segments import RecordingInfo, stack_signatures
from emovote.core.text import normalize_name


@dataclass(frozen=True)
class Provenance:
    """The recordings and speakers that a model was trained on.

    Attributes
    ----------
    recordings : ndarray of shape (n_recordings, n_values)
        The audio fingerprints.
    speakers : dict of str to ndarray of uint64
        Hashes of the speaker names, by origin: the name of a known dataset, or "".
    has_all_speakers : bool
        Whether every training utterance had a speaker.
    is_complete : bool
        False if the model adapts a base model that has no provenance.
    """

    recordings: np.ndarray
    speakers: dict[str, np.ndarray]
    has_all_speakers: bool
    is_complete: bool = True

    @classmethod
    def from_training_data(
        cls, speakers: Mapping[str, Collection[str]], recording_infos: Sequence[RecordingInfo]
    ) -> Self:
        digests = {origin: np.unique(_hash_names(set(names) - {""})) for origin, names in speakers.items()}
        all_named = all(all(names) for names in speakers.values())
        return cls(np.unique(stack_signatures(recording_infos), axis=0), digests, all_named)

    def with_base(self, base: "Provenance | None") -> "Provenance":
        """Return the union with the provenance of the `base` model."""
        if base is None:
            return replace(self, is_complete=False)
        speakers = self.speakers | base.speakers
        for origin in self.speakers.keys() & base.speakers.keys():
            speakers[origin] = np.union1d(self.speakers[origin], base.speakers[origin])
        recordings = np.unique(np.concatenate([self.recordings, base.recordings]), axis=0)
        return Provenance(
            recordings, speakers, self.has_all_speakers and base.has_all_speakers, self.is_complete and base.is_complete
        )

    def match_recordings(self, recording_infos: Sequence[RecordingInfo]) -> np.ndarray:
        """Return a mask of the recordings that are in the training set or duplicate one that is."""
        return find_known(stack_signatures(recording_infos), self.recordings) >= 0

    def match_speakers(self, speakers: Sequence[str], origin: str) -> np.ndarray:
        """Return a mask of the `speakers` that are training speakers from the same `origin`."""
        return np.isin(_hash_names(speakers), self.speakers.get(origin, []))

    def match_ambiguous_speakers(self, speakers: Sequence[str], origin: str) -> np.ndarray:
        """Return a mask of the name matches where exactly one origin is known. Known datasets share no speakers."""
        matches = np.zeros(len(speakers), bool)
        for training_origin in self.speakers:
            if bool(training_origin) != bool(origin):
                matches |= self.match_speakers(speakers, training_origin)
        return matches


def _hash_names(names: Iterable[str]) -> np.ndarray:
    digests = [hashlib.sha256(normalize_name(name).encode(errors="backslashreplace")).hexdigest() for name in names]
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)
