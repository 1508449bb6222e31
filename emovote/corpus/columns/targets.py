"""Read each row's prediction targets: a label, ratings, or the votes of several raters."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from emovote.core.column_names import METADATA_COLUMNS
from emovote.core.errors import EmovoteError
from emovote.core.text import format_count, format_list, normalize_name
from emovote.corpus.columns.names import (
    find_label_columns,
    find_vote_columns,
    is_vote_count_request,
    list_columns,
    require_column,
    split_column_names,
)
from emovote.corpus.columns.partitions import parse_partition
from emovote.corpus.columns.values import find_missing_codes, is_missing, read_numbers
from emovote.corpus.labels import find_missing_labels, format_label_counts, read_labels
from emovote.corpus.raters import compute_mean_ratings, find_majority_label, read_vote_counts
from emovote.corpus.records import CorpusOptions, RawCorpus, RawRow, Vote

MAX_TARGET_COUNT = 50
MAX_RATING = 1e9


@dataclass(frozen=True)
class RowTargets:
    """One entry per row. `vote_source` describes the columns of votes, if the labels or ratings come from those."""

    labels: list[str]
    votes: list[tuple[Vote, ...]]
    ratings: list[dict[str, float]]
    vote_source: str = ""


def read_targets(
    source: str, raw_corpus: RawCorpus, options: CorpusOptions, requested_labels: Collection[str], *, labelled: bool
) -> RowTargets:
    """Read the labels and, if `labelled`, the ratings of `options.target`. `requested_labels` are never missing."""
    rows, targets = raw_corpus.rows, options.target if labelled else ()
    columns = list_columns(rows)
    label_names = split_column_names(options.label, columns)
    if len(label_names) > 1 and len(targets) == 1 and normalize_name(targets[0]) not in columns:
        return _read_rating_columns(
            source, raw_corpus, _require_rater_columns(source, label_names, columns), targets[0]
        )
    if len(label_names) > 1:
        result = _read_label_columns(raw_corpus, _require_rater_columns(source, label_names, columns), requested_labels)
    else:
        result = _read_label_or_counts(source, raw_corpus, options, requested_labels)
    if targets:
        return RowTargets(result.labels, [()] * len(rows), read_ratings(source, rows, targets))
    if labelled and not any(result.labels) and not any(result.votes):
        raise EmovoteError(
            f"{source}: {raw_corpus.missing_labels_message or _explain_no_labels(columns, options.label)}"
        )
    return replace(result, ratings=[{}] * len(rows))


def _require_rater_columns(source: str, label_names: Sequence[str], columns: Collection[str]) -> list[str]:
    rater_columns = [require_column(source, name, columns) for name in label_names]
    if len(set(rater_columns)) < len(rater_columns):
        raise EmovoteError(f"`label` names a column twice: {format_list(rater_columns)}.")
    return rater_columns


def _read_rating_columns(source: str, raw_corpus: RawCorpus, rater_columns: Sequence[str], target: str) -> RowTargets:
    votes = []
    for ratings in read_rater_ratings(source, raw_corpus.rows, rater_columns, target):
        row_votes = (Vote(rater, ratings={target: rating}) for rater, rating in ratings.items())
        votes.append(tuple(vote for vote in row_votes if not vote.is_empty))
    means = [compute_mean_ratings(row_votes, [target]) for row_votes in votes]
    return RowTargets([""] * len(votes), votes, means, f"one column per rater: {format_list(rater_columns)}")


def _read_label_columns(
    raw_corpus: RawCorpus, rater_columns: Sequence[str], requested_labels: Collection[str]
) -> RowTargets:
    cells = [row.cells.get(column, "") for row in raw_corpus.rows for column in rater_columns]
    all_labels, notes = _read_label_cells(cells, requested_labels)
    raw_corpus.notes += notes
    labels = iter(all_labels)
    votes = [tuple(Vote(rater, label) for rater in rater_columns if (label := next(labels))) for _ in raw_corpus.rows]
    return RowTargets(
        list(map(find_majority_label, votes)), votes, [], f"one column per rater: {format_list(rater_columns)}"
    )


def _read_label_or_counts(
    source: str, raw_corpus: RawCorpus, options: CorpusOptions, requested_labels: Collection[str]
) -> RowTargets:
    """A label column has priority over vote counts, unless the label is given as `votes`."""
    columns = list_columns(raw_corpus.rows)
    ignored_columns = set(map(normalize_name, options.ignore_columns))
    class_by_column = find_vote_columns([column for column in columns if column not in ignored_columns])
    votes = read_vote_counts(raw_corpus.rows, class_by_column)
    requests_counts = bool(class_by_column) and is_vote_count_request(options.label, columns)
    if not requests_counts:
        labels = _read_label_column(source, raw_corpus, options.label, requested_labels)
        if any(labels) or options.label or not class_by_column:
            if class_by_column and not options.label:
                raw_corpus.notes.append(
                    'The label column is used. For the majority of the vote counts, pass `label="votes"`.'
                )
            return RowTargets(labels, votes, [])
    return RowTargets(list(map(find_majority_label, votes)), votes, [], f"vote counts: {format_list(class_by_column)}")


def _read_label_column(
    source: str, raw_corpus: RawCorpus, label: str | None, requested_labels: Collection[str]
) -> list[str]:
    columns = list_columns(raw_corpus.rows)
    candidates = [require_column(source, label, columns)] if label else find_label_columns(columns)
    parsed_by_column = {
        column: _read_label_cells([row.cells.get(column, "") for row in raw_corpus.rows], requested_labels)
        for column in candidates
    }
    non_empty_columns = [column for column in candidates if any(parsed_by_column[column][0])]
    if not non_empty_columns:
        return [""] * len(raw_corpus.rows)
    labels, notes = parsed_by_column[non_empty_columns[0]]
    for column in non_empty_columns[1:]:
        if list(map(str.casefold, parsed_by_column[column][0])) != list(map(str.casefold, labels)):
            raise EmovoteError(
                f"{source}: the columns '{non_empty_columns[0]}' and '{column}' differ. Select one with `label`."
            )
    classes = set(labels) - {""}
    if len(classes) > 1 and all(map(parse_partition, classes)):
        raise EmovoteError(
            f"{source}: {format_list(sorted(classes))} are partitions of a corpus, not classes. Set `label` to another "
            "column."
        )
    raw_corpus.notes += notes
    return labels


def _read_label_cells(cells: Sequence[str], requested_labels: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the labels, with "" for a missing one, and notes that count the missing-value markers."""
    markers = find_missing_labels(set(cells), requested_labels)
    missing_cells = [cell for cell in cells if cell and cell in markers]
    retained_cells = [cell for cell in cells if cell and cell not in markers and is_missing(cell)]
    notes = []
    if missing_cells:
        notes.append(
            f"Read {format_count(len(missing_cells), 'label')} as missing (unlabelled): "
            f"{format_label_counts(missing_cells)}. "
            "To use such a value as a class, name it in `classes` or `merge`."
        )
    if retained_cells:
        notes.append(
            f"Read as a class, and not as missing: {format_label_counts(retained_cells)}. `drop` excludes a class."
        )
    return read_labels("" if cell in markers else cell for cell in cells), notes


def _explain_no_labels(columns: Sequence[str], label: str | None) -> str:
    candidates = find_label_columns(columns, label)
    cause = f"the column '{candidates[0]}' is empty" if candidates else "there is no column 'emotion' or 'label'"
    return (
        f"{cause}. Name the label column with `label`. Columns: {format_list(columns)}. "
        'For one column per rater, pass `label="A,B,C"`.'
    )


def read_ratings(source: str, rows: Sequence[RawRow], targets: Sequence[str]) -> list[dict[str, float]]:
    """Return each row's rating by target, keyed as in `targets`. A missing value is NaN."""
    _validate_targets(targets)
    columns = {target: require_column(source, target, list_columns(rows)) for target in targets}
    ratings = {target: _read_rating_column(rows, column) for target, column in columns.items()}
    for target, column in columns.items():
        _validate_ratings(source, rows, {column: ratings[target]})
    return [{target: ratings[target][index] for target in targets} for index in range(len(rows))]


def read_rater_ratings(
    source: str, rows: Sequence[RawRow], columns: Sequence[str], target: str
) -> list[dict[str, float]]:
    """Return each row's ratings of `target` by column, where each of `columns` is one rater."""
    _validate_targets([target])
    ratings = {column: _read_rating_column(rows, column) for column in columns}
    _validate_ratings(source, rows, ratings)
    return [{column: ratings[column][index] for column in columns} for index in range(len(rows))]


def _validate_targets(targets: Sequence[str]) -> None:
    if len(targets) > MAX_TARGET_COUNT:
        raise EmovoteError(f"`target` must name at most {MAX_TARGET_COUNT} columns; got {len(targets)}.")
    names = [normalize_name(target) for target in targets]
    for name in names:
        if names.count(name) > 1:
            raise EmovoteError(f"`target` names '{name}' twice.")
        if name in METADATA_COLUMNS:
            raise EmovoteError(f"`target` cannot be '{name}', which is a reserved output column. Rename that column.")


def _read_rating_column(rows: Sequence[RawRow], column: str) -> list[float]:
    return read_numbers(rows, column, "`target` takes columns of ratings; for a column of classes, use `label`.")


def _validate_ratings(source: str, rows: Sequence[RawRow], ratings_by_column: Mapping[str, Sequence[float]]) -> None:
    """Reject an empty scale, a rating over the limit, and a missing-value code. All columns share one scale."""
    values = {rating for ratings in ratings_by_column.values() for rating in ratings if not math.isnan(rating)}
    if not values:
        raise EmovoteError(f"{source}: the column '{next(iter(ratings_by_column))}' is empty.")
    codes = find_missing_codes(values)
    for column, ratings in ratings_by_column.items():
        for row, rating in zip(rows, ratings, strict=True):
            if abs(rating) > MAX_RATING:
                raise EmovoteError(
                    f"{row.location}: its {column} is {row.cells[column]}, and the limit is {MAX_RATING:,.0f}."
                )
            if rating in codes:
                raise EmovoteError(
                    f"{row.location}: its {column} is {rating:g}, a missing-value code: the other ratings run from "
                    f"{min(values - codes):g} to {max(values - codes):g}. Empty the cells that hold it "
                    f"({format_count(ratings.count(rating), 'row')}), or write NA in them."
                )
