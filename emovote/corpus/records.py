"""The types that describe a corpus, in the order of loading: `RawTable`, `RawCorpus`, then `Corpus`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Union

from emovote.core.errors import AudioError, EmovoteError
from emovote.core.options import declare_option

if TYPE_CHECKING:
    import numpy as np
    import pandas

    from emovote.audio.clip import AudioReader, Clip, Format
    from emovote.audio.segmentation.turns import Turn

PARTITIONS = ("train", "dev", "test")
MAX_ROW_COUNT = 2_000_000
_PROBE_SECONDS = 0.05

# A row's text by lower-case column name.
Cells = dict[str, str]
# A row's location, such as "labels.csv, row 3", and its cells.
TableRecord = tuple[str, Cells]
EmbeddedAudio = bytes | tuple["np.ndarray", int]
CorpusSource = Union[str, os.PathLike[str], "pandas.DataFrame"]


@dataclass(frozen=True, slots=True)
class Vote:
    """One rater's label or ratings of an utterance. Anonymous votes for one label may be one `Vote` with a `count`."""

    rater: str = ""
    label: str = ""
    ratings: Mapping[str, float] = field(default_factory=dict)
    count: float = 1

    @property
    def is_empty(self) -> bool:
        return not self.label and all(map(math.isnan, self.ratings.values()))


@dataclass(frozen=True)
class Utterance:
    """A recording or a time range of it, from a corpus or passed to `predict`.

    Attributes
    ----------
    id : str
        An identifier that does not change when the corpus is moved.
    file : str
        The audio file's path, or only a name if `audio` is set.
    label, speaker, gender, fold : str
        Empty if unknown.
    start, end : float or None
        The time range in seconds. None is the start or end of the file.
    group : str
        The unit that a split never divides; by default, the speaker.
    channel, track : int or None
        Numbered from 1. None selects all channels, or the default track.
    columns : mapping of str to str
        All cells of the utterance's table row.
    audio : bytes, (ndarray, int), reader or None
        Audio without a file of its own: encoded bytes, or `(samples, sampling_rate)`.
    ratings : mapping of str to float
        One value per regression target; NaN if missing.
    corpus : str
        The corpus name, if several corpora are combined.
    votes : sequence of Vote
        The individual raters' votes, if the corpus has them.
    by_channel : bool
        Whether each channel is a separate speaker track.
    turns : tuple of Turn or None
        The speaker turns, relative to `start`. None means that no turns were requested.
    """

    id: str
    file: str
    label: str = ""
    start: float | None = None
    end: float | None = None
    speaker: str = ""
    gender: str = ""
    group: str = ""
    fold: str = ""
    channel: int | None = None
    track: int | None = None
    columns: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    audio: "bytes | tuple[np.ndarray, int] | AudioReader | None" = field(default=None, compare=False, repr=False)
    ratings: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    corpus: str = ""
    votes: Sequence[Vote] = field(default=(), compare=False, repr=False)
    by_channel: bool = False
    turns: "tuple[Turn, ...] | None" = field(default=None, repr=False)

    @property
    def is_conversation(self) -> bool:
        """Whether its speaker tracks are predicted separately."""
        return self.by_channel or self.turns is not None

    @property
    def clip(self) -> "Clip":
        from emovote.audio.clip import Clip

        source = self.file if self.audio is None else self.audio
        return Clip(source, self.start, self.end, self.channel, self.track)


@dataclass(frozen=True)
class DataIssue:
    """A problem with one file or row. `kind` is a short category for counting, and `reason` is the message."""

    file: str
    kind: str
    reason: str


class RawRow(NamedTuple):
    """An unparsed row whose audio path is resolved. `location` identifies the row in messages."""

    file: str
    cells: Cells
    location: str
    audio: EmbeddedAudio | None = None

    @property
    def table_location(self) -> str:
        """The location without the row number."""
        return self.location.rpartition(", ")[0] or self.location

    def probe_audio(self, *, at_seconds: float = 0.0, track: int | None = None) -> "Format | None":
        """Return the recording's format, or None if no audio can be decoded at `at_seconds`."""
        from emovote.audio.clip import Clip, Format
        from emovote.audio.decoding import stream_audio  # reading a run must not load FFmpeg

        audio_format = Format()
        source = self.file if self.audio is None else self.audio
        clip = Clip(source, at_seconds, at_seconds + _PROBE_SECONDS, track=track)
        try:
            sample_count = sum(len(block) for block in stream_audio(clip, audio_format))
        except AudioError:
            return None
        return audio_format if sample_count else None


@dataclass
class RawCorpus:
    """The rows that a format reader found, before their columns are parsed.

    Attributes
    ----------
    description : str
        The source format, for messages, such as "a table".
    root : Path
        The corpus's root directory.
    rows : list of RawRow
    excluded, warnings : list of DataIssue
        The issues of the excluded rows, and those of the retained rows.
    notes : list of str
        Messages for the user about how the source was read.
    sources : list of Path
        The tables and options files that were read.
    file_columns : list of str
        The columns that name the audio. They are not parsed as anything else.
    dataset_name : str
        The public dataset that the file names identify, if any.
    missing_labels_message : str
        The error message to use if labels are required and no row has one.
    """

    description: str
    root: Path
    rows: list[RawRow] = field(default_factory=list)
    excluded: list[DataIssue] = field(default_factory=list)
    warnings: list[DataIssue] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)
    file_columns: list[str] = field(default_factory=list)
    dataset_name: str = ""
    missing_labels_message: str = ""

    def extend(self, other: "RawCorpus") -> None:
        self.rows += other.rows
        self.excluded += other.excluded
        self.warnings += other.warnings
        self.notes += other.notes
        self.sources += other.sources
        self.file_columns += other.file_columns


@dataclass(frozen=True)
class Corpus:
    """The utterances of one corpus, and a record of how they were loaded.

    Attributes
    ----------
    name : str
    description, excluded, warnings, dataset_name, notes, sources
        As in `RawCorpus`.
    utterances : sequence of Utterance
    grouping : str
        The column that `Utterance.group` comes from.
    targets : sequence of str
        The regression targets. If there are any, the utterances have ratings and no labels.
    has_majority_labels : bool
        Whether each label is the majority of the utterance's votes.
    tied : sequence of Utterance
        The utterances that were excluded because their votes have no majority.
    """

    name: str
    description: str
    utterances: Sequence[Utterance]
    excluded: Sequence[DataIssue] = ()
    warnings: Sequence[DataIssue] = ()
    grouping: str = "speaker"
    dataset_name: str = ""
    notes: Sequence[str] = ()
    sources: Sequence[Path] = ()
    targets: Sequence[str] = ()
    has_majority_labels: bool = False
    tied: Sequence[Utterance] = ()

    @property
    def classes(self) -> list[str]:
        return sorted({utterance.label for utterance in self.utterances} - {""}, key=str.casefold)

    @property
    def has_partitions(self) -> bool:
        """Whether every `fold` is one of `PARTITIONS`, and there is a train partition and at least one other."""
        folds = {utterance.fold for utterance in self.utterances}
        return folds <= set(PARTITIONS) and "train" in folds and len(folds) > 1


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How to read a table or a directory of audio. `predict` takes these options too."""

    speaker: str | None = declare_option("The column of the speakers; 'speaker' by default.", metavar="COLUMN")
    pattern: str | None = declare_option("Read columns from file names, as in '{speaker}_{label}_*'.")
    file_column: str | None = declare_option("The column that names the audio.", metavar="COLUMN")
    audio: Path | None = declare_option("The directory that holds a table's audio.", metavar="DIR")
    exclude: Sequence[str] = declare_option(
        "Exclude the files or directories that match.", default=(), metavar="GLOB", multiple=True
    )
    ignore_columns: Sequence[str] = declare_option(
        "Do not read this column as a time, a channel or a train/test partition.",
        default=(),
        metavar="COLUMN",
        flag="--ignore-column",
        multiple=True,
    )
    table: Sequence[str] = declare_option(
        "Read this table of a directory or database, or this sheet of a workbook.", default=(), metavar="NAME"
    )
    tier: Sequence[str] = declare_option(
        "The TextGrid tier that holds the labels or the turns.", default=(), metavar="NAME"
    )
    time_unit: str | None = declare_option("The unit of a table's times: s, ms or samples.", metavar="s|ms|samples")
    first_channel: int | None = declare_option(
        "Whether a table counts channels and tracks from 0 or from 1.", metavar="0|1", text_type=int
    )


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(InputOptions):
    """How to read a corpus. `label`, `target`, `speaker`, `group` and `rater` name columns, or fields of `pattern`."""

    label: str | None = declare_option(
        "The column of the labels ('emotion' or 'label' by default), or one per rater: A,B,C.", metavar="COLUMN"
    )
    target: Sequence[str] = declare_option(
        "Columns of ratings to use as regression targets instead of the label.", default=(), metavar="A,B"
    )
    rater: str | None = declare_option("The column of the raters, in a table with one row per rater.", metavar="COLUMN")
    group: str | None = declare_option(
        "Split by this column, such as session, instead of by speaker.", metavar="COLUMN"
    )
    classes: Sequence[str] = declare_option("Keep only these labels.", default=(), metavar="A,B,C")
    drop: Sequence[str] = declare_option("Exclude these labels.", default=(), metavar="A,B")
    merge: Mapping[str, str] = declare_option(
        "Rename or merge labels.", default_factory=dict, metavar="OLD=NEW", flag="--map", multiple=True
    )


DEFAULT_CORPUS_OPTIONS = CorpusOptions()


class NotACorpusTableError(EmovoteError):
    """The file is valid, but is not a table of recordings. A directory reader skips such a file."""


@dataclass
class RawTable:
    """The text rows of a table, before their audio paths are resolved.

    `source` identifies the table in messages, and `title` is its file or sheet name. `audio` holds any embedded
    audio, by column name and row index.
    """

    source: str
    title: str
    records: list[TableRecord] = field(default_factory=list)
    audio: dict[str, dict[int, EmbeddedAudio]] = field(default_factory=dict)

    def list_columns(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(cells for _, cells in self.records)))


def validate_row_count(source: object, row_count: int) -> None:
    if row_count > MAX_ROW_COUNT:
        raise EmovoteError(f"{source}: the table is over the limit of {MAX_ROW_COUNT:,} rows.")
