"""Resolve the inputs of `predict` into utterances with their speaker tracks.

The readers of tables and turns are imported on demand, so that predicting one audio file starts quickly.
"""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from emovote.audio.clip import Clip
from emovote.audio.segmentation.turns import Turn
from emovote.core.errors import EmovoteError
from emovote.core.text import format_count, normalize_name
from emovote.corpus.files import DATABASE_FILES, describe_skipped_files, has_audio_suffix, index_directory
from emovote.corpus.records import DEFAULT_CORPUS_OPTIONS, CorpusOptions, CorpusSource, RawCorpus, RawRow, Utterance

log = logging.getLogger(__name__)


def list_utterances(
    inputs: Any, *, sampling_rate: int | None = None, corpus_options: CorpusOptions = DEFAULT_CORPUS_OPTIONS
) -> list[Utterance]:
    """Expand one input or several, in order. A missing file stays in the list, and is rejected when it is read."""
    sources = [inputs] if _is_single_input(inputs) else inputs
    utterances = [
        utterance for source in sources for utterance in _expand_source(source, sampling_rate, corpus_options)
    ]
    if len(utterances) < 2:
        return utterances
    from emovote.corpus.utterances import deduplicate_ids

    return deduplicate_ids(utterances)


def assign_speaker_tracks(
    utterances: list[Utterance],
    *,
    channel: int | str | None = None,
    track: int | None = None,
    turns: Any = None,
    corpus_options: CorpusOptions = DEFAULT_CORPUS_OPTIONS,
) -> list[Utterance]:
    """Return the utterances with the requested `channel` (a number from 1, or "all"), audio `track` and `turns`."""
    if track is not None:
        utterances = [replace(utterance, track=track) for utterance in utterances]
    if normalize_name(str(channel)) == "all":
        utterances = [replace(utterance, channel=None, by_channel=True) for utterance in utterances]
    elif channel is not None:
        utterances = [replace(utterance, channel=_parse_channel(channel)) for utterance in utterances]
    if turns is None:
        return utterances
    from emovote.corpus.turns.matching import match_turns

    matched_turns = match_turns(turns, utterances, corpus_options)
    return [_attach_turns(utterance, matched_turns.get(utterance.file, [])) for utterance in utterances]


def _parse_channel(channel: int | str) -> int:
    try:
        return int(channel)
    except ValueError:
        raise EmovoteError(f"`channel` takes a number from 1, or 'all'; got '{channel}'.") from None


def _attach_turns(utterance: Utterance, turns: Sequence[Turn]) -> Utterance:
    """Attach the turns within the utterance's time range and channel. Turns with channels imply `by_channel`."""
    start, end = utterance.start or 0.0, utterance.end or math.inf
    selected_turns = []
    for turn in turns:
        is_on_channel = utterance.channel is None or turn.voice.channel in (None, utterance.channel)
        if is_on_channel and turn.start < end and turn.end > start:
            selected_turns.append(turn._replace(start=max(turn.start, start) - start, end=min(turn.end, end) - start))
    has_channels = utterance.channel is None and any(turn.voice.channel for turn in selected_turns)
    return replace(utterance, turns=tuple(selected_turns), by_channel=utterance.by_channel or has_channels)


def _is_single_input(inputs: Any) -> bool:
    if isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[1], int | float | np.number):
        return True
    if isinstance(inputs, list | tuple):
        return False
    is_single = isinstance(inputs, str | bytes | bytearray | memoryview | np.ndarray) or hasattr(inputs, "read")
    return is_single or not isinstance(inputs, Iterable) or _is_data_frame(inputs)


def _is_data_frame(source: Any) -> bool:
    from emovote.corpus.tables.objects import is_data_frame

    return is_data_frame(source)


def _expand_source(source: Any, sampling_rate: int | None, options: CorpusOptions) -> list[Utterance]:
    if isinstance(source, Utterance):
        return [source]
    if isinstance(source, str | os.PathLike):
        return _expand_path(Path(source), options)
    if _is_data_frame(source):
        return _read_corpus_source(source, options)
    if isinstance(source, Clip):
        (utterance,) = _expand_source(source.source, sampling_rate, options)
        return [replace(utterance, start=source.start, end=source.end, channel=source.channel, track=source.track)]
    return [_wrap_in_memory_audio(source, sampling_rate)]


def _wrap_in_memory_audio(source: Any, sampling_rate: int | None) -> Utterance:
    if isinstance(source, np.ndarray):
        if sampling_rate is None:
            raise EmovoteError("An array needs its rate: pass `sampling_rate`, or a (samples, sampling_rate) pair.")
        source = (source, sampling_rate)
    if isinstance(source, tuple):
        return Utterance("array", "array", audio=source)
    if isinstance(source, bytes | bytearray | memoryview):
        return Utterance("bytes", "bytes", audio=bytes(source))
    if hasattr(source, "read"):
        return _read_file_object(source)
    raise EmovoteError(f"Unsupported input type {type(source).__name__}: pass paths, bytes, or arrays with their rate.")


def _read_file_object(file: Any) -> Utterance:
    name = file.name if isinstance(getattr(file, "name", None), str) else "bytes"
    if not isinstance(file.read(0), bytes):
        raise EmovoteError(f"{name}: the file is open as text. Open it with mode 'rb'.")
    return Utterance(name, name, audio=file.read())


def _expand_path(path: Path, options: CorpusOptions) -> list[Utterance]:
    if path.is_dir():
        return _list_directory(path, options)
    if not has_audio_suffix(path.name) and _is_corpus_file(path):
        return _read_corpus_source(path, options)
    return [Utterance(str(path), str(path))]


def _is_corpus_file(path: Path) -> bool:
    from emovote.corpus.tables.readers import is_table

    lists_audio = is_table(path) or path.suffix.lower() in (".toml", ".textgrid") or path.name in DATABASE_FILES
    return lists_audio and path.is_file()


def _list_directory(directory: Path, options: CorpusOptions) -> list[Utterance]:
    """List its audio files, with paths relative to `directory` as typed. Without audio files, read its table."""
    index = index_directory(directory, options.exclude)
    if not index.audio_files:
        return _read_corpus_source(directory, options)
    raw_corpus = RawCorpus("", index.root, [RawRow(str(file), {}, str(file)) for file in index.audio_files])
    raw_corpus.notes = [*index.notes, *describe_skipped_files(index.other_files)]
    if options.pattern:
        from emovote.corpus.columns.patterns import add_pattern_fields

        raw_corpus = add_pattern_fields(raw_corpus, options.pattern)
    utterances = _make_unlabeled_utterances(str(directory), raw_corpus, options)
    names = [str(directory / Path(utterance.file).relative_to(index.root)) for utterance in utterances]
    return [replace(utterance, id=name, file=name) for utterance, name in zip(utterances, names, strict=True)]


def _read_corpus_source(source: CorpusSource, options: CorpusOptions) -> list[Utterance]:
    from emovote.corpus.options import resolve_configs
    from emovote.corpus.sources import read_source

    (settings,) = resolve_configs([source], options)
    return _make_unlabeled_utterances(settings.source_name, read_source(settings, None), settings.options)


def _make_unlabeled_utterances(source: str, raw_corpus: RawCorpus, options: CorpusOptions) -> list[Utterance]:
    from emovote.corpus.utterances import build_utterances

    utterances = build_utterances(source, raw_corpus, [""] * len(raw_corpus.rows), options)
    for note in dict.fromkeys(raw_corpus.notes):
        log.info("%s: %s", source, note)
    if raw_corpus.excluded:
        first = raw_corpus.excluded[0]
        log.warning(
            "%s: excluded %s. The first is %s: %s.",
            source,
            format_count(len(raw_corpus.excluded), "row"),
            first.file,
            first.reason,
        )
    return utterances
