"""Read delimited text and xlsx workbooks: detect the separator and the header row, and keep every cell as text."""

import csv
import io
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain, islice
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from emovote.core.errors import EmovoteError
from emovote.core.text import MAX_TEXT_BYTES, format_list, normalize_name, read_text, truncate_text, validate_file_size
from emovote.corpus.columns.names import FILE_COLUMNS, find_columns, find_label_columns, find_metadata_columns
from emovote.corpus.columns.time_parsing import find_time_columns
from emovote.corpus.files import has_audio_suffix
from emovote.corpus.records import NotACorpusTableError, RawTable, TableRecord, validate_row_count

RowIterator = Iterator[list[str]]

WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm"})
DELIMITED_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".txt"})
_MAX_HEADER_ROW = 1000
_WINDOW_ROW_COUNT = 50
# Per line, during separator detection. With a wrong separator, all lines together may parse as one cell.
_SAMPLED_CHARACTER_COUNT = 2500
_SEPARATORS = ",;\t|"
_ESCAPED_FORMULA_PREFIXES = ("'=", "'+", "'-", "'@")

_MAX_COLUMN_COUNT = 1000
_MERGED_CELL = re.compile(rb'<mergeCell ref="([A-Z]{1,2})(\d+):[A-Z]+(\d+)"')
_UNCALCULATED_FORMULA = re.compile(rb'<c r="([A-Z]{1,2})(\d+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')
_FORMULA_ERROR = "#VALUE!"
_MAX_UNCOMPRESSED_BYTES = 4 * MAX_TEXT_BYTES
# openpyxl propagates the exceptions of the zip reader, the XML parser and its own descriptors.
_WORKBOOK_ERRORS = (
    BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    SyntaxError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
    AttributeError,
    OverflowError,
)


class _HeaderRank(NamedTuple):
    """The evidence that a row is the header, compared in field order."""

    is_multi_column_header: bool = False
    has_key_column: bool = False
    known_name_count: int = 0


@dataclass(frozen=True)
class _HeaderRow:
    """A candidate header row. `row_number` starts at 1."""

    row_number: int
    names: list[str]
    rank: _HeaderRank


def read_delimited(path: Path, key_columns: Collection[str]) -> RawTable:
    """Read delimited text, with the separator that gives the highest-ranked header."""
    text = read_text(path)
    lines = [line[:_SAMPLED_CHARACTER_COUNT] for line in text[:1_000_000].splitlines()[:_MAX_HEADER_ROW]]

    def score_separator(separator: str) -> tuple[_HeaderRank, int]:
        windows = (
            "\n".join(lines[start : start + _WINDOW_ROW_COUNT]) + "\n"
            for start in range(0, len(lines), _WINDOW_ROW_COUNT)
        )
        sampled_rows = chain.from_iterable(
            iter_delimited_rows(path, window, separator, strict=False) for window in windows
        )
        header, rows = _search_header(sampled_rows, key_columns)
        return header.rank, len(header.names) or _compute_median_width(rows)

    rows = iter_delimited_rows(path, text, max(_SEPARATORS, key=score_separator), strict=True)
    header, first_rows = _search_header(rows, key_columns)
    return _build_table(str(path), path.stem, header, chain(first_rows, rows))


def read_workbook(path: Path, key_columns: Collection[str], requested_sheets: Sequence[str]) -> list[RawTable]:
    """Read the sheets in `requested_sheets` or, by default, those that most resemble tables of recordings."""
    validate_file_size(path, MAX_TEXT_BYTES)
    sheets = _open_sheets(path)
    titles = [_find_sheet(path, name, sheets) for name in requested_sheets] or list(sheets)
    headers, first_rows = {}, {}
    for title in titles:
        headers[title], first_rows[title] = _search_header(sheets[title], key_columns)
    scores = {title: _score_sheet(headers[title], first_rows[title]) for title in titles}
    return [
        _build_table(f"{path}, sheet '{title}'", title, headers[title], chain(first_rows[title], sheets[title]))
        for title in titles
        if requested_sheets or scores[title] == max(scores.values())
    ]


def _find_sheet(path: Path, name: str, titles: Collection[str]) -> str:
    for title in titles:
        if normalize_name(title) == normalize_name(name):
            return title
    raise EmovoteError(f"{path}: it has no sheet '{name}'. Sheets: {format_list(titles)}.")


def _score_sheet(header: _HeaderRow, first_rows: Sequence[list[str]]) -> tuple[bool, ...]:
    has_file_names = header.rank.has_key_column or any(map(has_audio_suffix, chain.from_iterable(first_rows)))
    return (
        has_file_names,
        bool(find_label_columns(header.names)),
        bool(header.rank.known_name_count),
        bool(header.names),
    )


def _search_header(rows: RowIterator, key_columns: Collection[str]) -> tuple[_HeaderRow, list[list[str]]]:
    """Return the header and the consumed rows. Rows are read in windows until one has an unambiguous header."""
    consumed_rows: list[list[str]] = []
    best = _find_header([], key_columns)
    while len(consumed_rows) < _MAX_HEADER_ROW and (window := list(islice(rows, _WINDOW_ROW_COUNT))):
        header = _find_header(window, key_columns)
        if not consumed_rows or (header.rank.is_multi_column_header and header.rank > best.rank):
            best = replace(header, row_number=header.row_number + len(consumed_rows))
        consumed_rows += window
        has_recordings = any(
            map(has_audio_suffix, chain.from_iterable(row for row in window if _count_filled_cells(row) > 1))
        )
        if best.rank.known_name_count > 1 or has_recordings or all(best.rank):
            break
    return best, consumed_rows


def _find_header(first_rows: Sequence[list[str]], key_columns: Collection[str]) -> _HeaderRow:
    """Return the row with the most known column names, or else the first full-width row. A single cell is a title."""
    median_width, headers = _compute_median_width(first_rows), []
    for row_number, row in enumerate(first_rows, 1):
        names, width = [normalize_name(cell) for cell in row], _count_filled_cells(row)
        keys = find_columns(names, (*key_columns, *FILE_COLUMNS))
        known_names = {*keys, *find_metadata_columns(names), *find_time_columns(names)}
        is_full = width >= min(median_width, max(2, median_width - 1))
        if is_full and any(map(has_audio_suffix, names)):
            break  # this is a data row
        if width and (known_names or is_full):
            rank = _HeaderRank(width > 1 and bool(known_names), bool(keys), len(known_names))
            headers.append(_HeaderRow(row_number, names, rank))
    return max(headers, key=lambda header: header.rank, default=_HeaderRow(0, [], _HeaderRank()))


def _count_filled_cells(row: Sequence[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _compute_median_width(rows: Sequence[list[str]]) -> int:
    return median_low(list(filter(None, map(_count_filled_cells, rows))) or [0])


def _build_table(source: str, title: str, header: _HeaderRow, rows: RowIterator) -> RawTable:
    if not header.names:
        raise NotACorpusTableError(
            f"{source}: it has no header in its first {_MAX_HEADER_ROW:,} rows. "
            "Add a first row that names the columns, such as file,emotion."
        )
    try:
        return RawTable(source, title, list(_iter_records(source, header, rows)))
    except EmovoteError as error:
        if any(header.rank):
            raise
        raise NotACorpusTableError(str(error)) from None


def _iter_records(source: str, header: _HeaderRow, rows: RowIterator) -> Iterator[TableRecord]:
    names = header.names
    _validate_unique_names(source, names)
    for row_number, row in enumerate(islice(rows, header.row_number, None), header.row_number + 1):
        validate_row_count(source, row_number - header.row_number)
        values = [_unescape_formula(cell.strip()) for cell in row] + [""] * (len(names) - len(row))
        if any(values[len(names) :]):
            if len(names) == 1 and not any(header.rank):
                raise EmovoteError(
                    f"{source}: found no header before row {row_number}, where the columns begin. Name the columns, "
                    f"such as file,emotion, in one of the first {_MAX_HEADER_ROW:,} rows."
                )
            raise EmovoteError(
                f"{source}, row {row_number}: it has more cells than the header has columns. "
                "Put quotes around a value that holds the separator, such as a decimal comma."
            )
        if any(values) and not _is_repeated_header(values, names):
            cells = dict(zip(names, values, strict=False))
            cells.pop("", None)
            yield f"{source}, row {row_number}", cells


def _unescape_formula(cell: str) -> str:
    """Remove the apostrophe that emovote's tables put before text that a spreadsheet would evaluate as a formula."""
    return cell[1:] if cell.startswith(_ESCAPED_FORMULA_PREFIXES) else cell


def _is_repeated_header(values: Sequence[str], names: Sequence[str]) -> bool:
    """Detect a repeated header, as concatenated files have; its first name may follow a byte order mark."""
    return values[len(names) - 1].casefold() == names[-1] and list(map(normalize_name, values[: len(names)])) == names


def _validate_unique_names(source: str, names: Sequence[str]) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise EmovoteError(f"{source}: the column '{truncate_text(name)}' occurs twice in the header. Rename one.")
        seen.add(name)


def iter_delimited_rows(path: Path, text: str, separator: str, *, strict: bool) -> RowIterator:
    # Remove spaces after a closing quote, so that `strict` rejects only an unclosed quote.
    text = re.sub(rf'" +(?=[{re.escape(separator)}\r\n]|\Z)', '"', text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for row in reader:
            start = reader.line_num + 1
            yield row
    except csv.Error as error:
        raise EmovoteError(f"{path}, line {start}: {error}. Check for an unclosed quotation mark.") from None


def _open_sheets(path: Path) -> dict[str, RowIterator]:
    """Return a lazy row iterator for each visible sheet, by title."""
    from openpyxl import load_workbook

    content = path.read_bytes()
    with _translate_workbook_errors(path), warnings.catch_warnings(action="ignore"):  # about styles and extensions
        with ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNCOMPRESSED_BYTES:
                raise EmovoteError(
                    f"{path}: its uncompressed size is over the limit of {_MAX_UNCOMPRESSED_BYTES // 2**20} MB."
                )
        workbook = load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    return {
        sheet.title: _iter_sheet_rows(path, sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible"
    }


def _iter_sheet_rows(path: Path, sheet: Any) -> RowIterator:
    """Yield a sheet's rows as text. A vertically merged cell is repeated in each of its rows."""
    with _translate_workbook_errors(path):
        sheet.reset_dimensions()  # some programs store wrong dimensions, which would hide rows
        merged, uncalculated = _find_merged_and_uncalculated_cells(sheet)
        active_merges: dict[int, tuple[str, int]] = {}
        for row_number, row in enumerate(sheet.rows, 1):
            if len(row) > _MAX_COLUMN_COUNT and any(cell.value is not None for cell in row[_MAX_COLUMN_COUNT:]):
                raise EmovoteError(
                    f"{path}, row {row_number}: it has more than {_MAX_COLUMN_COUNT:,} columns, the limit."
                )
            cells = dict(enumerate(map(_format_sheet_cell, row[:_MAX_COLUMN_COUNT])))
            cells |= dict.fromkeys(uncalculated.get(row_number, ()), _FORMULA_ERROR)
            active_merges = {
                column: (text, last_row) for column, (text, last_row) in active_merges.items() if row_number <= last_row
            }
            active_merges |= {
                column: (cells.get(column, ""), last_row) for column, last_row in merged.get(row_number, ())
            }
            cells |= {column: text for column, (text, _) in active_merges.items()}
            yield [cells.get(column, "") for column in range(max(cells, default=-1) + 1)]


def _find_merged_and_uncalculated_cells(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], dict[int, list[int]]]:
    """Return, by row number, the merged cells as `(column, last row)` and the columns of uncalculated formulas.

    In read-only mode openpyxl returns both as empty cells, but an empty time or channel has its own meaning.
    """
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as source:
        markup = source.read()
    merged, uncalculated = defaultdict(list), defaultdict(list)
    for letters, first_row, last_row in _MERGED_CELL.findall(markup):
        merged[int(first_row)].append((column_index_from_string(letters.decode()) - 1, int(last_row)))
    for letters, row_number in _UNCALCULATED_FORMULA.findall(markup):
        uncalculated[int(row_number)].append(column_index_from_string(letters.decode()) - 1)
    return merged, uncalculated


@contextmanager
def _translate_workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except EmovoteError:
        raise
    except _WORKBOOK_ERRORS as error:
        cause = truncate_text(str(error), 80) or type(error).__name__
        raise EmovoteError(f"{path}: this is not an xlsx workbook, or it is damaged ({cause}).") from None


def _format_sheet_cell(cell: Any) -> str:
    """Return a cell's text. The number format `00` keeps its leading zero, so speaker 03 stays 03."""
    text = format_cell(cell.value)
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or ""):
        return text.zfill(len(cell.number_format))
    return text


def format_cell(value: Any) -> str:
    """Format a typed value as the text of a CSV cell."""
    if value is None or value != value:
        return ""
    if isinstance(value, timedelta):
        value = value / timedelta(seconds=1)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
