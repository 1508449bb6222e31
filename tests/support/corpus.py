"""Helper functions for the tests of the corpus readers."""

import json
from pathlib import Path

import numpy as np

from emovote.api.arguments import read_corpora
from emovote.corpus.records import Corpus
from support import synthesize_tone, write_wav


def load_corpus(source, *, labelled=True, **options) -> Corpus:
    return read_corpora([source], options, Path("downloads"), labelled=labelled)[0]


def summarize_corpus(corpus):
    return [(utterance.id, utterance.speaker, utterance.label) for utterance in corpus.utterances]


def list_time_ranges(corpus):
    return [(utterance.start, utterance.end) for utterance in corpus.utterances]


def list_relative_files(corpus, directory):
    return [Path(utterance.file).relative_to(directory).as_posix() for utterance in corpus.utterances]


def create_empty_files(directory, *names):
    for name in names:
        write_text(directory / name, "")
    return directory


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def write_json_lines(path, entries):
    return write_text(path, "".join(json.dumps(entry) + "\n" for entry in entries))


def write_recording(path, seconds=6, rate=8000, channels=1):
    return write_wav(
        path, np.stack([synthesize_tone(220 * (index + 1), seconds, rate) for index in range(channels)], 1), rate
    )
