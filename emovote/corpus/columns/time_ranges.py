"""Read each row's time range in seconds. A column that may select the audio is parsed or rejected, never ignored."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median

from emovote.core.errors import EmovoteError
from emovote.corpus.columns.names import (
    find_columns,
    find_metadata_columns,
    list_columns,
    sample_evenly,
    sample_readable_indices,
)
from emovote.corpus.columns.time_parsing import (
    AMBIGUOUS_UNIT,
    Seconds,
    TimeColumn,
    find_time_columns,
    infer_time_role,
    is_missing_time,
    is_time,
    read_times,
    validate_decimal_marks,
)
from emovote.corpus.records import RawRow

OptionalTimeRange = tuple[float | None, float | None]

# Columns with these names are time columns only if their cells are times.
_GENERIC_NAMES = ("from", "to", "until", "length", "len", "stop", "finish")
_TOLERANCE_SECONDS = 0.011
_SAMPLED_ROW_COUNT = 200
_MIN_PROBED_ROW_COUNT = 3
_MAX_CANDIDATE_COUNT = 30
_RATE_COLUMNS = ("sample_rate", "sampling_rate")
_SPEECHBRAIN_COLUMNS = {"wav", "start", "stop", "duration"}
# Few utterances are longer than this in seconds, and none is shorter in milliseconds.
_MAX_TYPICAL_DURATION = 60
# For an unreadable file, which is rejected later, so the value affects no result.
_FALLBACK_SAMPLING_RATE = 16_000


def read_time_ranges(
    rows: Sequence[RawRow], columns: Collection[str] | None = None, unit: str | None = None, *, validate: bool = False
) -> list[OptionalTimeRange]:
    """Return each row's time range.

    Parameters
    ----------
    rows : sequence of RawRow
    columns : collection of str, optional
        The columns to consider; by default, all.
    unit : {"s", "ms", "samples"}, optional
        The unit of the columns whose names specify none; inferred by default.
    validate : bool, default=False
        Whether to reject times that contradict the recording or its other rows.

    Returns
    -------
    list of (float or None, float or None)
        Start and end in seconds. None is the start or end of the file.
    """
    by_role = _group_time_columns(rows, list_columns(rows) if columns is None else columns)
    if not by_role["start"] and not by_role["end"]:
        return _read_duration_only(rows, by_role["duration"], unit or "s")
    end_columns = by_role["end"] or by_role["duration"][:1]
    validate_decimal_marks(rows, [column.name for column in (*by_role["start"], *end_columns)])
    unit = unit or _infer_unit(rows, [*by_role["start"], *end_columns])
    starts, ends = _merge_time_columns(rows, by_role["start"], unit), _merge_time_columns(rows, end_columns, unit)
    if not by_role["end"]:
        ends = list(map(_compute_end, starts, ends))
    time_ranges = list(map(_build_time_range, rows, starts, ends))
    if validate:
        _validate_missing_times(rows, starts, ends, by_role["start"], end_columns)
        _validate_time_origin(rows, time_ranges, [column.name for column in (*by_role["start"], *end_columns)])
    return time_ranges


def _validate_missing_times(
    rows: Sequence[RawRow],
    starts: Sequence[float | None],
    ends: Sequence[float | None],
    start_columns: Sequence[TimeColumn],
    end_columns: Sequence[TimeColumn],
) -> None:
    """Reject a missing time that cannot mean the start or end of the file.

    That is a marker such as `?` next to a known time, or a blank that makes the range contain another row's range.
    """
    if not start_columns or not end_columns:
        return
    earliest_end: dict[str, float] = {}
    latest_start: dict[str, float] = {}
    for row, start, end in zip(rows, starts, ends, strict=True):
        if start is not None and end is not None:
            earliest_end[row.file] = min(end, earliest_end.get(row.file, end))
            latest_start[row.file] = max(start, latest_start.get(row.file, start))
    for row, start, end in zip(rows, starts, ends, strict=True):
        start_cell, end_cell = (row.cells.get(columns[0].name) for columns in (start_columns, end_columns))
        if start is None and end is None:
            is_unknown = bool(start_cell) and row.file in earliest_end
        elif start is None and end is not None:
            is_unknown = bool(start_cell) or end > earliest_end.get(row.file, end)
        elif start and end is None:
            # audformat writes NaT for the end of the file.
            is_unknown = end_cell not in (None, "", "NaT") or start < latest_start.get(row.file, start)
        else:
            continue
        if is_unknown:
            column = (start_columns if start is None else end_columns)[0]
            raise EmovoteError(
                f"{row.location}: its '{column.name}' is missing, so its time range in {row.file} is unknown. "
                "Fill in the time, or delete the row."
            )


def _validate_time_origin(
    rows: Sequence[RawRow], time_ranges: Sequence[OptionalTimeRange], column_names: Sequence[str]
) -> None:
    """Reject times that refer to the recording from which the files were cut, as IEMOCAP's do."""
    row_by_range = {
        (row.file, start, end): row for row, (start, end) in zip(rows, time_ranges, strict=True) if start and end
    }
    if len(row_by_range) < _MIN_PROBED_ROW_COUNT or len(row_by_range) >= 2 * len(
        {row.file for row in row_by_range.values()}
    ):
        return
    timed_rows, midpoints = list(row_by_range.values()), [(start + end) / 2 for _, start, end in row_by_range]
    probed_indices = sample_readable_indices(timed_rows)
    out_of_range = [index for index in probed_indices if not timed_rows[index].probe_audio(at_seconds=midpoints[index])]
    if len(probed_indices) >= _MIN_PROBED_ROW_COUNT and 2 * len(out_of_range) > len(probed_indices):
        quoted_names = " and ".join(f"'{name}'" for name in column_names)
        raise EmovoteError(
            f"{rows[0].table_location}: {quoted_names} lie past the end of {len(out_of_range)} of the "
            f"{len(probed_indices)} "
            f"files that were sampled, such as {timed_rows[out_of_range[0]].file}. If they refer to a longer recording "
            f"from which the files were cut, pass `ignore_columns={list(column_names)}` to read whole files. "
            "If they are not in seconds, set `time_unit`."
        )


def _compute_end(start: float | None, duration: float | None) -> float | None:
    """Round the sum, so that 0.1 + 0.2 equals an end of 0.3."""
    return None if duration is None else round((start or 0) + duration, 9)


def _build_time_range(row: RawRow, start: float | None, end: float | None) -> OptionalTimeRange:
    if end is None:
        return start or None, None
    if end <= (start or 0):
        raise EmovoteError(f"{row.location}: it ends at {end:g} s, which is not after its start at {start or 0:g} s.")
    return start or 0.0, end


def _group_time_columns(rows: Sequence[RawRow], names: Collection[str]) -> dict[str, list[TimeColumn]]:
    """Return each role's columns, most explicit first. Reject an ambiguous name unless its role has a column."""
    recognized = find_time_columns(names)
    columns = [column for column in recognized.values() if _is_time_column(rows, column.name)]
    columns.sort(key=lambda column: (column.name in _GENERIC_NAMES, not column.unit))
    by_role = {}
    for role in ("start", "end", "duration"):
        candidates = [column for column in columns if column.role == role]
        by_role[role] = [column for column in candidates if column.unit != AMBIGUOUS_UNIT] or candidates
    assigned_roles = {role for role in by_role if by_role[role]}
    if {"start", "duration"} <= assigned_roles:
        assigned_roles.add("end")
    for name in names:
        role = infer_time_role(name)
        if role and role not in assigned_roles and name not in recognized and _contains_times(rows, name):
            raise EmovoteError(
                f"{rows[0].table_location}: the column '{name}' may be the {role} time of each utterance, "
                "but its name is "
                f"ambiguous. If it is, rename it '{role}'. If not, pass `ignore_columns=\"{name}\"`."
            )
    return by_role


def _is_time_column(rows: Sequence[RawRow], name: str) -> bool:
    if name in _GENERIC_NAMES:
        return _contains_times(rows, name)
    return not all(is_missing_time(row.cells.get(name, "")) for row in rows)


def _contains_times(rows: Sequence[RawRow], name: str) -> bool:
    cells = (row.cells.get(name, "") for row in rows)
    sample = sample_evenly([cell for cell in cells if not is_missing_time(cell)], _SAMPLED_ROW_COUNT)
    return 2 * sum(map(is_time, sample)) > len(sample)


def _merge_time_columns(rows: Sequence[RawRow], columns: Sequence[TimeColumn], unit: str) -> list[float | None]:
    """Return the seconds that one role's columns give. ELAN writes each time in several formats, which must agree."""
    times: list[float | None] = [None] * len(rows)
    for column in columns:
        for index, other in enumerate(_read_seconds(rows, column, unit)):
            time = times[index]
            if time is None:
                times[index] = other
            elif other is not None and abs(other - time) > _TOLERANCE_SECONDS:
                raise EmovoteError(
                    f"{rows[index].location}: '{columns[0].name}' and '{column.name}' both look like the "
                    f"{column.role}, "
                    f"but give {time:g} s and {other:g} s. Rename one, or name it in `ignore_columns`."
                )
    return times


def _read_duration_only(rows: Sequence[RawRow], columns: Sequence[TimeColumn], unit: str) -> list[OptionalTimeRange]:
    """Handle a duration without a start. It normally states the file's length, but in a NeMo manifest it truncates."""
    whole_files: list[OptionalTimeRange] = [(None, None)] * len(rows)
    column = next((column for column in columns if "dur" in column.name and column.unit != AMBIGUOUS_UNIT), None)
    if column is None or not _contains_times(rows, column.name):
        return whole_files
    for row in (rows[index] for index in sample_readable_indices(rows)):
        (duration,) = _read_seconds([row], column, unit)
        if not duration or not _is_longer_than(row, duration):
            continue
        if "audio_filepath" in row.cells:
            return list(map(_build_time_range, rows, [None] * len(rows), _read_seconds(rows, column, unit)))
        raise EmovoteError(
            f"{row.location}: '{column.name}' is {duration:g} s, but {row.file} is longer, "
            "and no column gives a start. "
            f"Add a column 'start' to read only that segment, or pass `ignore_columns=\"{column.name}\"` "
            "to read whole files."
        )
    return whole_files


def _is_longer_than(row: RawRow, duration: float) -> bool:
    """Return whether the recording exceeds `duration` seconds by more than rounding or codec padding explains."""
    margin_seconds = 1.0 if duration.is_integer() else 0.25
    return row.probe_audio(at_seconds=duration + margin_seconds) is not None


def _infer_unit(rows: Sequence[RawRow], columns: Sequence[TimeColumn]) -> str:
    """Return the unit of the columns whose names specify none: seconds, unless other columns or the audio conflict."""
    for column in columns:
        if column.unit == AMBIGUOUS_UNIT:
            raise _build_unit_error(rows, column, "its name denotes different units in different programs")
    unitless = [column for column in columns if not column.unit]
    subsecond = [column for column in columns if column.unit in ("ms", "samples")]
    if unitless and subsecond and unitless[0].role not in {column.role for column in subsecond}:
        raise _build_unit_error(rows, unitless[0], f"'{subsecond[0].name}' is not in seconds")
    if not unitless or not _is_too_long_for_seconds(sample_evenly(rows, _SAMPLED_ROW_COUNT), unitless):
        return "s"
    if rows[0].cells.keys() >= _SPEECHBRAIN_COLUMNS:
        return "samples"
    raise _build_unit_error(rows, unitless[-1], "as seconds, its numbers lie far past the ends of the recordings")


def _build_unit_error(rows: Sequence[RawRow], column: TimeColumn, cause: str) -> EmovoteError:
    return EmovoteError(
        f"{rows[0].table_location}: the unit of the column '{column.name}' is ambiguous: {cause}. "
        "Set `time_unit` to s, ms or "
        f'samples. If the column does not select the audio, pass `ignore_columns="{column.name}"`.'
    )


def _is_too_long_for_seconds(rows: Sequence[RawRow], columns: Sequence[TimeColumn]) -> bool:
    """Return whether most recordings end before half their listed end time. Audio is probed only for long durations."""
    times_by_role = {column.role: read_times(rows, column.name, "") for column in columns}
    ends = times_by_role.get("end") or times_by_role.get("duration") or times_by_role["start"]
    starts = times_by_role["start"] if {"start", "end"} <= times_by_role.keys() else [None] * len(rows)
    timed_rows, timed_ends, durations = [], [], []
    for row, start, end in zip(rows, starts, ends, strict=True):
        if end and not isinstance(end, Seconds):
            timed_rows.append(row)
            timed_ends.append(end)
            durations.append(end - (start or 0))
    if not durations or median(durations) <= _MAX_TYPICAL_DURATION:
        return False
    probed_indices = sample_readable_indices(timed_rows)
    ended_early = [
        index for index in probed_indices if not timed_rows[index].probe_audio(at_seconds=timed_ends[index] / 2)
    ]
    return 2 * len(ended_early) > len(probed_indices)


def _read_seconds(rows: Sequence[RawRow], column: TimeColumn, unit: str) -> list[float | None]:
    """Return a column's times in seconds. `unit` applies if neither the column name nor the cell specifies one."""
    if column.unit not in ("", AMBIGUOUS_UNIT):
        unit = column.unit
    times = read_times(rows, column.name, unit)
    per_second = _read_sampling_rates(rows) if unit == "samples" else [1000 if unit == "ms" else 1] * len(rows)
    for index, time in enumerate(times):
        if time is not None:
            times[index] = float(time) if isinstance(time, Seconds) else time / per_second[index]
    return times


def _read_sampling_rates(rows: Sequence[RawRow]) -> list[int]:
    """Return each row's sampling rate in Hz, from the table or else from the file."""
    column = next(iter(find_columns(rows[0].cells, _RATE_COLUMNS)), "")
    rate_by_file: dict[str, int] = {}
    rates = []
    for row in rows:
        rate_cell = row.cells.get(column, "").removesuffix(".0")
        rate = int(rate_cell) if rate_cell.isdecimal() and len(rate_cell) < 10 else 0
        if not rate and row.file not in rate_by_file:
            audio_format = row.probe_audio()
            rate_by_file[row.file] = audio_format.sampling_rate if audio_format else _FALLBACK_SAMPLING_RATE
        rates.append(rate or rate_by_file[row.file])
    return rates


def reject_unrecognized_times(
    source: str,
    rows: Sequence[RawRow],
    time_ranges: Sequence[OptionalTimeRange],
    columns: Collection[str],
    rater_column: str | None,
) -> None:
    """Reject a table whose repeated files differ in numeric columns that look like unrecognized times."""
    if any(end is not None for _, end in time_ranges):
        return
    repeats = _find_repeated_rows(rows, rater_column)
    if 4 * len(repeats) < len(rows):
        return
    varying = _find_varying_time_columns(sample_evenly(repeats, _SAMPLED_ROW_COUNT), columns)
    candidates = _find_ordered_pair([row for _, row in sample_evenly(repeats, _SAMPLED_ROW_COUNT)], varying)
    candidates = candidates or [column for column in varying if "time" in column or find_time_columns([column])]
    if candidates:
        quoted = " and ".join(f"'{column}'" for column in candidates[:2])
        raise EmovoteError(
            f"{source}: it lists the same files several times, with different numbers under {quoted}, but does not "
            "give both a start and an end. Name such columns 'start' and 'end', or list them in `ignore_columns`."
        )


def _find_repeated_rows(rows: Sequence[RawRow], rater_column: str | None) -> list[tuple[RawRow, RawRow]]:
    """Return `(first row, later row)` for each row that repeats a file for the same rater."""
    first_rows: dict[tuple[str, str | None], RawRow] = {}
    pairs = ((first_rows.setdefault((row.file, row.cells.get(rater_column or "")), row), row) for row in rows)
    return [(first, row) for first, row in pairs if first is not row]


def _find_varying_time_columns(repeats: Sequence[tuple[RawRow, RawRow]], columns: Collection[str]) -> list[str]:
    metadata_columns = find_metadata_columns(columns)
    varying = []
    for column in columns:
        cells = [(first.cells.get(column, ""), row.cells.get(column, "")) for first, row in repeats]
        differing_count = sum(1 for earlier, later in cells if earlier != later)
        if (
            column not in metadata_columns
            and 2 * differing_count > len(cells)
            and all(is_time(later) for _, later in cells)
        ):
            varying.append(column)
    return varying[:_MAX_CANDIDATE_COUNT]


def _find_ordered_pair(rows: Sequence[RawRow], columns: Sequence[str]) -> list[str]:
    """Return two adjacent columns of which the second is always greater, like a start and an end."""
    times = {column: [time or 0.0 for time in read_times(rows, column, "")] for column in columns}
    for first, second in pairwise(columns):
        if all(start < end for start, end in zip(times[first], times[second], strict=True)):
            return [first, second]
    return []
