"""The corrections table. `train` reads it as a corpus, and several servers may write to it concurrently."""

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock, Timeout
from scipy.io import wavfile

from emovote.core.errors import EmovoteError
from emovote.core.storage.files import write_atomically
from emovote.core.text import decode_text, format_list, normalize_name
from emovote.corpus.columns.channels import CHANNEL, TRACK, read_selector_columns
from emovote.corpus.columns.names import list_columns
from emovote.corpus.columns.time_ranges import read_time_ranges
from emovote.corpus.files import get_relative_name, join_path, make_absolute
from emovote.corpus.records import Cells, RawRow, Utterance
from emovote.corpus.tables.spreadsheets import iter_delimited_rows
from emovote.report.escaping import escape_control_characters, escape_spreadsheet_formula, write_csv

_SUFFIX = ".corrections.csv"
_TIME_COLUMN = "corrected_at"
_CLIP_COLUMNS = ("start", "end", "channel", "track")
# The directory reader skips a table with `utterance` and `predicted`, so this one is never read as corpus metadata.
_LAST_COLUMNS = ("original", "predicted", "picked_by", "utterance", _TIME_COLUMN)
_STANDARD_COLUMNS = ("file", *_CLIP_COLUMNS, "speaker", "gender", *_LAST_COLUMNS)
_SEPARATORS = ",;\t|"
_LOCK_TIMEOUT_SECONDS = 20


class ClipKey(NamedTuple):
    """Identifies the audio of a correction. Unlike a row index, it does not depend on the corpus options."""

    file: str
    start: float
    end: float | None
    channel: int | None
    track: int | None

    @classmethod
    def from_fields(
        cls, file: str, start: float | None, end: float | None, channel: int | None, track: int | None
    ) -> Self:
        return cls(file, round(start or 0.0, 6), end and round(end, 6), channel, track)


def get_default_table_path(source: Path) -> Path:
    """Return a path next to `source`, or in the working directory if the parent of `source` is read-only."""
    source = make_absolute(source)
    directory = source.parent if os.access(source.parent, os.W_OK) else Path.cwd()
    return directory / ((source.stem if source.is_file() else source.name) + _SUFFIX)


@dataclass
class _Grid:
    """Every cell of the file, including title rows, columns without a header and rows that name no recording.

    `rows` follow the header. `indices` lists the rows about each recording, and `records` has each row's named cells.
    """

    title_rows: list[list[str]] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    records: list[Cells] = field(default_factory=list)
    indices: dict[ClipKey, list[int]] = field(default_factory=dict)

    def get_row_number(self, index: int) -> int:
        """Return the number that a spreadsheet shows for `rows[index]`."""
        return len(self.title_rows) + 2 + index


class CorrectionTable:
    """The CSV file at `path`. Each change rereads it under a lock, and alters only the row of one recording."""

    def __init__(self, path: Path) -> None:
        self.path = make_absolute(path)
        self._directory = self.path.parent
        self._content = b""
        self._grid = _Grid()
        self._rows: dict[ClipKey, Cells] = {}
        self._lock = threading.RLock()
        self._file_lock = FileLock(self._directory / f".{self.path.name}.lock", timeout=_LOCK_TIMEOUT_SECONDS)

    def read_records(self) -> Mapping[ClipKey, Cells]:
        """Return the file's current records. In a recording's duplicate rows, later non-blank cells take precedence."""
        with self._lock:
            content = self.path.read_bytes() if self.path.exists() else b""
            if content != self._content:
                self._set_grid(self._parse_grid(content), content)
            return self._rows

    def find_conflicts(self, column: str) -> set[ClipKey]:
        """Return the recordings whose rows have different values in `column`."""
        with self._lock:
            self.read_records()
            grid = self._grid
        return {
            clip_key
            for clip_key, indices in grid.indices.items()
            if len({normalize_name(grid.records[index].get(column, "")) for index in indices} - {""}) > 1
        }

    def get_clip_key(self, utterance: Utterance) -> ClipKey:
        file = utterance.file if _has_portable_path(utterance) else str(self._get_copy_path(utterance))
        return ClipKey.from_fields(file, utterance.start, utterance.end, utterance.channel, utterance.track)

    def save(self, utterance: Utterance, cells: Cells) -> None:
        """Insert or update the row of `utterance`, and flush it to disk."""
        clip_key = self.get_clip_key(utterance)
        with self.lock_table():
            index = self._find_row(clip_key)
            if not _has_portable_path(utterance):
                _copy_audio(utterance, Path(clip_key.file))
            cells = self._build_metadata_cells(utterance, clip_key) | cells
            if index is not None:  # the user may have corrected the speaker or the gender
                record = self._grid.records[index]
                cells |= {column: record[column] for column in ("speaker", "gender") if record.get(column)}
            self._write_row(clip_key, index, cells)

    def remove(self, utterance: Utterance, columns: Iterable[str] = ("label",)) -> None:
        """Delete the recording's row. If the user has added cells to it, only blank the correction's `columns`."""
        clip_key, columns = self.get_clip_key(utterance), list(columns)
        with self.lock_table():
            index = self._find_row(clip_key)
            if index is None:
                return
            cells = zip(map(normalize_name, self._grid.header), self._grid.rows[index], strict=True)
            has_user_cells = any(cell.strip() and name not in (*_STANDARD_COLUMNS, *columns) for name, cell in cells)
            self._write_row(clip_key, index, dict.fromkeys([*columns, "picked_by"], "") if has_user_cells else None)

    def copy_to(self, path: Path, keys: Sequence[ClipKey], changes: Cells) -> None:
        """Write the rows of `keys`, updated with `changes`, to `path` with absolute file paths.

        The user's own columns are omitted, because a name such as `split` or `emotion` would change how it is read.
        """
        rows, header = self.read_records(), [*_STANDARD_COLUMNS, "label"]
        records = (rows[clip_key] | {"file": clip_key.file} | changes for clip_key in keys if clip_key in rows)
        write_csv(path, [header, *([record.get(column, "") for column in header] for record in records)])

    @contextmanager
    def lock_table(self) -> Iterator[None]:
        """Exclude other threads and servers, so that a read and a change are atomic. The lock is reentrant."""
        try:
            with self._lock, self._file_lock:
                yield
        except Timeout:
            raise EmovoteError(
                f"{self.path}: another server has locked it for {_LOCK_TIMEOUT_SECONDS} s. Try again."
            ) from None
        except OSError as error:
            raise EmovoteError(f"{self.path}: could not be written ({error.strerror or error}).") from None

    def _find_row(self, clip_key: ClipKey) -> int | None:
        self.read_records()
        indices = self._grid.indices.get(clip_key, [])
        if len(indices) > 1:
            row_numbers = format_list(str(self._grid.get_row_number(index)) for index in indices)
            raise EmovoteError(
                f"{self.path}: rows {row_numbers} are all about this recording, so it is ambiguous which one to "
                "change. Edit them in the table, or keep only one."
            )
        return indices[0] if indices else None

    def _write_row(self, clip_key: ClipKey, index: int | None, cells: Cells | None) -> None:
        """Update `rows[index]` with `cells`. Append a row if `index` is None, and delete it if `cells` is None."""
        grid = self._grid
        names = list(map(normalize_name, grid.header))
        columns = [*(column for column in cells or () if column not in _LAST_COLUMNS), *_LAST_COLUMNS]
        new_columns = [column for column in columns if column not in names]
        names += new_columns
        rows, records, indices = [row + [""] * len(new_columns) for row in grid.rows], [*grid.records], {**grid.indices}
        if index is None:
            index, indices[clip_key] = len(rows), [len(rows)]
            rows.append([""] * len(names))
            records.append({})
        if cells is None:
            del rows[index], records[index], indices[clip_key]
            indices = {key: [other - (other > index) for other in values] for key, values in indices.items()}
        else:
            rows[index] = [cells.get(name, cell) for name, cell in zip(names, rows[index], strict=True)]
            records[index] = records[index] | cells
        header = [*grid.header, *new_columns]
        with write_atomically(self.path) as temporary_path:
            write_csv(temporary_path, [*grid.title_rows, header, *rows])
            with temporary_path.open("ab") as file:
                os.fsync(file.fileno())
            content = temporary_path.read_bytes()
        self._set_grid(_Grid(grid.title_rows, header, rows, records, indices), content)

    def _set_grid(self, grid: _Grid, content: bytes) -> None:
        self._grid, self._content = grid, content
        self._rows = {
            clip_key: {name: cell for index in indices for name, cell in grid.records[index].items() if cell}
            for clip_key, indices in grid.indices.items()
        }

    def _parse_grid(self, content: bytes) -> _Grid:
        if not content:
            return _Grid()
        all_rows, header_index = _split_table(self.path, decode_text(content, self.path))
        width = max(map(len, all_rows[header_index:]))
        header, *rows = (row + [""] * (width - len(row)) for row in all_rows[header_index:])
        names = list(map(normalize_name, header))
        if duplicate := next((name for name in names if name and names.count(name) > 1), None):
            raise EmovoteError(f"{self.path}: the header has the column '{duplicate}' twice. Rename one.")
        records = [{name: _unescape_cell(cell) for name, cell in zip(names, row, strict=True) if name} for row in rows]
        grid = _Grid(all_rows[:header_index], header, rows, records)
        rows_by_index = {
            index: RawRow(
                join_path(str(self._directory), cells["file"]), cells, f"{self.path}, row {grid.get_row_number(index)}"
            )
            for index, cells in enumerate(records)
            if cells["file"] and normalize_name(cells[_TIME_COLUMN]) != _TIME_COLUMN  # joined files repeat the header
        }
        indices = defaultdict(list)
        for index, clip_key in zip(
            rows_by_index, _parse_clip_keys(self.path, list(rows_by_index.values())), strict=True
        ):
            indices[clip_key].append(index)
        grid.indices = dict(indices)
        return grid

    def _build_metadata_cells(self, utterance: Utterance, clip_key: ClipKey) -> Cells:
        name = get_relative_name(clip_key.file, self._directory)
        if name != escape_spreadsheet_formula(name) or name.startswith(("~", " ", "'")):
            name = f"./{name}"  # prevents formula evaluation and home directory expansion
        clip_fields = {column: getattr(utterance, column) for column in _CLIP_COLUMNS}
        return {
            "file": name,
            **{column: "" if value is None else str(value) for column, value in clip_fields.items()},
            "speaker": utterance.speaker,
            "gender": utterance.gender,
            "utterance": utterance.id,
            _TIME_COLUMN: datetime.now(UTC).isoformat(timespec="seconds"),
        }

    def _get_copy_path(self, utterance: Utterance) -> Path:
        """Return a path in a hidden directory, so that the copy is never scanned as part of an enclosing corpus."""
        digest = hashlib.sha256(os.fsencode(utterance.file)).hexdigest()[:24]
        return self._directory / f".{self.path.stem}-audio" / f"{digest}.wav"


def _parse_clip_keys(path: Path, rows: Sequence[RawRow]) -> list[ClipKey]:
    """Parse with the corpus readers, because a spreadsheet may have saved the table with decimal commas."""
    if not rows:
        return []
    columns = [column for column in list_columns(rows) if column in _CLIP_COLUMNS]
    time_ranges = read_time_ranges(rows, columns, "s")
    channels = read_selector_columns(str(path), rows, columns, CHANNEL, 1, [])
    tracks = read_selector_columns(str(path), rows, columns, TRACK, 1, [])
    clip_fields = zip(rows, time_ranges, channels, tracks, strict=True)
    return [
        ClipKey.from_fields(row.file, *time_range, channel, track) for row, time_range, channel, track in clip_fields
    ]


def _split_table(path: Path, text: str) -> tuple[list[list[str]], int]:
    """Return the file's rows and the index of its header, under the separator that yields the required columns."""
    for separator in _SEPARATORS:
        if any(_is_header(line.replace('"', "").split(separator)) for line in text.splitlines()):
            rows = list(iter_delimited_rows(path, text, separator, strict=True))
            for index, row in enumerate(rows):
                if _is_header(row):
                    return rows, index
    raise EmovoteError(
        f"{path}: this is not a table of corrections, so it was not modified. Set `corrections` to another file."
    )


def _is_header(row: Sequence[str]) -> bool:
    return {"file", _TIME_COLUMN} <= set(map(normalize_name, row))


def _unescape_cell(cell: str) -> str:
    """Undo `escape_spreadsheet_formula`."""
    cell = cell.strip()
    return cell[1:] if escape_spreadsheet_formula(cell[1:]) == cell else cell


def _has_portable_path(utterance: Utterance) -> bool:
    """Return False for audio embedded in a Parquet file, and for a path that a table cell would alter."""
    file = utterance.file
    return utterance.audio is None and file == escape_control_characters(file) and (os.sep == "\\" or "\\" not in file)


def _copy_audio(utterance: Utterance, path: Path) -> None:
    audio = utterance.audio
    with write_atomically(path) as temporary_path:
        if isinstance(audio, tuple):
            wavfile.write(temporary_path, audio[1], audio[0])
        else:
            temporary_path.write_bytes(audio if isinstance(audio, bytes) else Path(utterance.file).read_bytes())
