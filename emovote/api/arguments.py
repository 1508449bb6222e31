"""Converts the corpus arguments that the API's functions share."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from emovote.api.options import PathLike
from emovote.corpus.records import DEFAULT_CORPUS_OPTIONS, Corpus, CorpusOptions, CorpusSource

Source = TypeVar("Source", PathLike, CorpusSource)


def read_corpora(
    sources: Sequence[CorpusSource], options: Mapping[str, Any], downloads: Path, *, labelled: bool = True
) -> list[Corpus]:
    """Load corpora under the fields of `CorpusOptions` in `options`. `labelled=False` keeps unlabelled audio."""
    from emovote.corpus.loading import load_corpora

    return load_corpora(sources, parse_corpus_options(options), downloads, labelled=labelled)


def parse_corpus_options(options: Mapping[str, Any]) -> CorpusOptions:
    if not options:  # predicting an audio file imports no corpus reader
        return DEFAULT_CORPUS_OPTIONS
    from emovote.corpus.options import parse_options

    return parse_options(options)


def to_source_list(sources: Source | Sequence[Source]) -> list[Source]:
    """Wrap a single path or DataFrame in a list."""
    if isinstance(sources, str | os.PathLike) or hasattr(sources, "columns"):
        return [sources]  # type: ignore[list-item]
    return list(sources)


def iter_corpus_files(corpora: Sequence[Corpus]) -> Iterator[object]:
    """Yield the tables and audio files of `corpora`, which no output may replace."""
    for corpus in corpora:
        yield from corpus.sources
        yield from (utterance.file for utterance in corpus.utterances)
