"""Identify public corpora by their file names. Other corpora reuse the naming schemes, so names must match exactly."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from emovote.corpus.columns.names import SENTENCE_COLUMNS, find_columns, list_columns, sample_evenly
from emovote.corpus.files import split_audio_suffix
from emovote.corpus.records import Cells, RawRow
from emovote.corpus.tables.spreadsheets import read_delimited

# A real copy may contain a few extra files. A corpus that only reuses the scheme has many invalid names.
_MAX_INVALID_FRACTION = 0.01
_SAMPLED_ROW_COUNT = 500


@dataclass(frozen=True)
class KnownCorpus:
    """A corpus whose file names encode its metadata.

    `scheme` captures the fields of a stem. `valid_pattern` matches only stems that the corpus can contain, and
    `well_formed_pattern` only those without a known irregularity.
    """

    name: str
    scheme: re.Pattern[str]
    valid_pattern: re.Pattern[str]
    emotions: Mapping[str, str]
    read_genders: Callable[[Path], Mapping[str, str]]
    well_formed_pattern: re.Pattern[str] | None = None

    def parse_stem(self, stem: str) -> Cells | None:
        match = self.valid_pattern.fullmatch(stem) and self.scheme.fullmatch(stem)
        return {**match.groupdict(), "emotion": self.emotions[match["emotion"].upper()]} if match else None

    def find_invalid_stems(self, stems: Sequence[str]) -> list[str]:
        """Return the stems that follow the scheme, but do not exist in this corpus."""
        return [stem for stem in stems if self.scheme.fullmatch(stem) and not self.valid_pattern.fullmatch(stem)]


def _read_cremad_genders(directory: Path) -> dict[str, str]:
    for table in (directory / "VideoDemographics.csv", directory.parent / "VideoDemographics.csv"):
        if table.is_file():
            return {cells.get("actorid", ""): cells.get("sex", "") for _, cells in read_delimited(table, ()).records}
    return {}


def _map_genders(male_speakers: str, female_speakers: str, directory: Path) -> dict[str, str]:
    return dict.fromkeys(male_speakers.split(), "male") | dict.fromkeys(female_speakers.split(), "female")


_compile_pattern = partial(re.compile, flags=re.IGNORECASE | re.ASCII)

KNOWN_CORPORA = (
    KnownCorpus(
        "EMO-DB",
        _compile_pattern(r"(?P<speaker>\d\d)(?P<sentence>[ab]\d\d)(?P<emotion>[a-z])[a-z]"),
        _compile_pattern(r"(0[389]|1[0-6])[ab]\d\d[WLEAFTN][a-z]"),
        {"W": "anger", "L": "boredom", "E": "disgust", "A": "fear", "F": "happiness", "T": "sadness", "N": "neutral"},
        partial(_map_genders, "03 10 11 12 15", "08 09 13 14 16"),
    ),
    KnownCorpus(
        "RAVDESS",
        _compile_pattern(r"\d\d-\d\d-(?P<emotion>\d\d)-(?P<intensity>\d\d)-(?P<sentence>\d\d)-\d\d-(?P<speaker>\d\d)"),
        # Two sentences, twice each, by 24 actors; neutral has no strong intensity.
        _compile_pattern(r"0[123]-0[12]-(01-01|0[2-8]-0[12])-0[12]-0[12]-(0[1-9]|1\d|2[0-4])"),
        {
            f"{code:02}": emotion
            for code, emotion in enumerate("neutral calm happiness sadness anger fear disgust surprise".split(), 1)
        },
        lambda directory: {f"{actor:02}": "male" if actor % 2 else "female" for actor in range(1, 25)},
    ),
    KnownCorpus(
        "CREMA-D",
        _compile_pattern(r"(?P<speaker>\d{4})_(?P<sentence>[a-z]{3})_(?P<emotion>[a-z]{3})_(?P<intensity>[a-z]{1,2})"),
        _compile_pattern(
            r"10(0[1-9]|[1-8]\d|9[01])_(DFA|IEO|IOM|ITH|ITS|IWL|IWW|MTI|TAI|TIE|TSI|WSI)_(ANG|DIS|FEA|HAP|NEU|SAD)_.*"
        ),
        {"ANG": "anger", "DIS": "disgust", "FEA": "fear", "HAP": "happiness", "NEU": "neutral", "SAD": "sadness"},
        _read_cremad_genders,
        well_formed_pattern=_compile_pattern(r".*_(LO|MD|HI|XX)"),
    ),
)


def match_naming_scheme(stems: Sequence[str]) -> KnownCorpus | None:
    """Return the corpus whose scheme most `stems` follow, whether or not they are its files."""
    for corpus in KNOWN_CORPORA:
        if 2 * sum(1 for stem in stems if corpus.scheme.fullmatch(stem)) > len(stems):
            return corpus
    return None


def detect_known_corpus(stems: Sequence[str]) -> KnownCorpus | None:
    """Return the corpus that `stems` belong to, or None."""
    corpus = match_naming_scheme(stems)
    return corpus if corpus and len(corpus.find_invalid_stems(stems)) <= _MAX_INVALID_FRACTION * len(stems) else None


def add_sentences(rows: Sequence[RawRow]) -> None:
    """Fill the column `sentence` from the table's sentence column, or else from a known corpus's file names."""
    sample = sample_evenly(rows, _SAMPLED_ROW_COUNT)
    sentence_columns = find_columns(list_columns(sample), SENTENCE_COLUMNS)
    if sentence_columns:
        for row in rows:
            row.cells["sentence"] = row.cells.get(sentence_columns[0], "")
        return
    corpus = detect_known_corpus([_get_stem(row) for row in sample])
    if corpus:
        for row in rows:
            row.cells["sentence"] = (corpus.parse_stem(_get_stem(row)) or {}).get("sentence", "")


def _get_stem(row: RawRow) -> str:
    return split_audio_suffix(row.file.rpartition(os.sep)[2])[0]
