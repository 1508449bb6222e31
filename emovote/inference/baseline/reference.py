"""The option `baseline`, and the known neutral speech that it may name: the reference."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from emovote.audio.segmentation.segments import RecordingInfo
from emovote.audio.segmentation.turns import SpeakerChannel
from emovote.core.errors import EmovoteError
from emovote.core.storage.output_paths import reject_empty_paths
from emovote.core.text import format_count, format_list, normalize_name
from emovote.corpus.inputs import list_utterances
from emovote.corpus.labels import get_canonical_emotion
from emovote.corpus.records import Utterance
from emovote.corpus.speakers import get_speaker_key
from emovote.inference.options import AUTO_BASELINE, NO_BASELINE
from emovote.inference.predictor import Predictor, SegmentPrediction, log_recording_warnings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reference:
    """The `utterances` of known neutral speech, and the `paths` by which the caller named them."""

    paths: Sequence[Path]
    utterances: Sequence[Utterance]

    def __str__(self) -> str:
        return format_list((path.name or str(path) for path in self.paths), 3) if self.paths else "data in memory"

    @property
    def files(self) -> list[Path]:
        """Every path that is read."""
        return [*self.paths, *(Path(utterance.file) for utterance in self.utterances if utterance.audio is None)]


@dataclass(frozen=True)
class ReferenceScores:
    """The predicted segments of a `Reference` by speaker key and channel, and the metadata of its utterances."""

    reference: Reference
    segments: dict[SpeakerChannel, list[SegmentPrediction]]
    recording_infos: Sequence[RecordingInfo]

    @classmethod
    def predict(cls, reference: Reference, predictor: Predictor) -> Self:
        """Raise if any utterance is unusable, since a baseline without it would silently change the results."""
        if predictor.normalizes_speakers:
            raise EmovoteError(
                "`baseline` takes no reference for this model: its speaker_normalization already subtracts each "
                "speaker's mean, and would remove the reference's own offset."
            )
        segments, infos = defaultdict(list), []
        for recording in log_recording_warnings(predictor.predict_recordings(reference.utterances)):
            utterance, accepted = recording.utterance, [segment for segment in recording if segment.scores]
            if recording.info.refusal or not accepted:
                cause = recording.info.refusal or "telephone band: the model was not trained on such audio"
                raise EmovoteError(f"{utterance.file} cannot be part of `baseline`: {cause}.")
            infos.append(recording.info)
            for segment in accepted:
                # A named speaker is the same person on any channel.
                channel = None if utterance.speaker else segment.info.channel or utterance.channel
                segments[SpeakerChannel(channel, get_speaker_key(utterance.speaker))].append(segment)
        return cls(reference, dict(segments), infos)

    def match_voice(self, voice: SpeakerChannel) -> SpeakerChannel | None:
        """Return the key of `segments` for a speaker track of the inputs, or None if the reference lacks it."""
        keys = [SpeakerChannel(None, get_speaker_key(voice.speaker))] if voice.speaker else []
        keys += [SpeakerChannel(voice.channel, ""), SpeakerChannel(None, "")]
        if not voice.speaker and len(self.segments) == 1:
            keys += [key for key in self.segments if key.speaker]
        return next((key for key in keys if key in self.segments), None)


def resolve_baseline(source: Any, inputs: Sequence[Utterance], sampling_rate: int | None = None) -> str | Reference:
    """Return "auto", "none", or the reference that `source` names, after validating it against the `inputs`."""
    if isinstance(source, Reference):
        return source
    if isinstance(source, str) and normalize_name(source) in (AUTO_BASELINE, NO_BASELINE):
        return normalize_name(source)
    if isinstance(source, bool):
        raise EmovoteError(f"`baseline` takes 'auto', 'none' or a path; got {source}.")
    reject_empty_paths(baseline=source)
    items = source if isinstance(source, list | tuple) else [source]
    paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
    for path in paths:
        if not path.exists():
            raise EmovoteError(f"{path}: no such file or directory. `baseline` takes 'auto', 'none' or a path.")
    reference = Reference(paths, list_utterances(source, sampling_rate=sampling_rate))
    if not reference.utterances:
        raise EmovoteError("`baseline` lists no recording.")
    _validate_labels(reference)
    _validate_speakers(reference, inputs)
    return reference


def _validate_labels(reference: Reference) -> None:
    """Reject a table that labels one of its rows with an emotion, as a whole corpus does."""
    from emovote.corpus.columns.names import LABEL_COLUMNS

    for utterance in reference.utterances:
        for column in LABEL_COLUMNS:
            label = utterance.columns.get(column, "")
            if get_canonical_emotion(label) not in (None, "neutral"):
                raise EmovoteError(
                    f"`baseline` must be neutral speech, but {reference} labels {utterance.file} as '{label}'."
                )


def _validate_speakers(reference: Reference, inputs: Sequence[Utterance]) -> None:
    known = _index_speakers(utterance.speaker for utterance in reference.utterances)
    speakers = _index_speakers(name for utterance in inputs for name in _list_speakers(utterance))
    missing = [name or "(no speaker)" for key, name in speakers.items() if key not in known]
    if "" in known:
        if len(missing) > 1:
            message = "`baseline` (%s) has speech without a speaker, which is used for all of: %s. %s"
            advice = "To give each their own, pass a table with the columns file and speaker."
            log.warning(message, reference, format_list(missing), advice)
    elif set(speakers) == {""}:
        if len(known) > 1:
            raise EmovoteError(
                f"`baseline` ({reference}) has {format_count(len(known), 'speaker')}, but the inputs name none. "
                "List the inputs in a table with a speaker column, or pass `turns`."
            )
    elif missing and len(missing) == len(speakers):
        raise EmovoteError(
            f"`baseline` ({reference}) has none of the inputs' speakers. It has {format_list(known.values())}; "
            f"the inputs have {format_list(missing)}."
        )
    elif missing := [name for name in missing if name != "(no speaker)" or len(known) > 1]:
        message = '`baseline` (%s) has no speech of %s, so `baseline="auto"` applies to them.'
        log.warning(message, reference, format_list(missing))


def _list_speakers(utterance: Utterance) -> list[str]:
    if utterance.turns is None:
        return [utterance.speaker]
    return [turn.voice.speaker or utterance.speaker for turn in utterance.turns]


def _index_speakers(names: Iterable[str]) -> dict[str, str]:
    return {get_speaker_key(name): name for name in dict.fromkeys(names)}
