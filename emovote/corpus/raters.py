"""Combine several raters' votes on a recording into one utterance with the majority label or the mean rating."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from emovote.core.errors import EmovoteError
from emovote.core.text import format_count, format_list
from emovote.corpus.columns.values import read_numbers
from emovote.corpus.labels import read_labels
from emovote.corpus.records import Corpus, DataIssue, RawCorpus, RawRow, Utterance, Vote
from emovote.corpus.speakers import UNKNOWN_GROUP

TIED_VOTES = "tied votes"

# Regions that two raters drew are one utterance if their intersection over union is at least this.
_MIN_REGION_IOU = 0.5
_MIN_REPEATED_RECORDING_COUNT = 3
_MIN_REPEATED_FRACTION = 0.2


def read_vote_counts(rows: Sequence[RawRow], class_by_column: Mapping[str, str]) -> list[tuple[Vote, ...]]:
    """Return each row's votes from the columns `votes_<class>`."""
    votes: list[list[Vote]] = [[] for _ in rows]
    for column, label in zip(class_by_column, read_labels(class_by_column.values()), strict=True):
        counts = read_numbers(rows, column, "A column votes_<class> holds the number of raters who chose that class.")
        for row, row_votes, count in zip(rows, votes, counts, strict=True):
            if count < 0 or math.isinf(count):
                raise EmovoteError(f"{row.location}: its {column} is {count:g}, but a vote count must be 0 or more.")
            if count > 0:
                row_votes.append(Vote(label=label, count=count))
    return list(map(tuple, votes))


def find_majority_label(votes: Iterable[Vote]) -> str:
    """Return the label with more votes than any other, or "" for a tie or no votes."""
    totals = _count_votes(votes)
    highest_total = max(totals.values(), default=0)
    top_labels = [label for label, total in totals.items() if math.isclose(total, highest_total)]
    return top_labels[0] if len(top_labels) == 1 else ""


def _count_votes(votes: Iterable[Vote]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for vote in votes:
        if vote.label:
            totals[vote.label] += vote.count
    return totals


def is_tied(utterance: Utterance) -> bool:
    return not utterance.label and any(vote.label for vote in utterance.votes)


def compute_mean_ratings(votes: Collection[Vote], targets: Iterable[str]) -> dict[str, float]:
    """Return the mean of each target over the raters who rated it, or NaN if none did."""
    means = {}
    for target in targets:
        ratings = [rating for vote in votes if not math.isnan(rating := vote.ratings.get(target, math.nan))]
        means[target] = fmean(ratings) if ratings else math.nan
    return means


def has_rater_rows(utterances: Sequence[Utterance]) -> bool:
    """Return whether rows without a rater column are votes: many recordings repeat, and some rows disagree."""
    row_counts = Counter(utterance.id for utterance in utterances)
    repeated_count = sum(count > 1 for count in row_counts.values())
    if repeated_count < max(_MIN_REPEATED_RECORDING_COUNT, _MIN_REPEATED_FRACTION * len(row_counts)):
        return False
    return len(
        {(utterance.id, utterance.label, *map(str, utterance.ratings.values())) for utterance in utterances}
    ) > len(row_counts)


def combine_rater_rows(
    utterances: Sequence[Utterance], raters: Sequence[str], raw_corpus: RawCorpus
) -> list[Utterance]:
    """Return one utterance per recording and time range. `utterances` and `raters` align with `raw_corpus.rows`."""
    row_groups = _group_rows(utterances, raters)
    _validate_speakers(
        [[utterances[index] for index in indices] for indices in row_groups], raw_corpus.rows[0].table_location
    )
    combined = []
    for indices in row_groups:
        votes: dict[object, Sequence[Vote]] = {}
        for index in indices:
            utterance, rater = utterances[index], raters[index]
            row_votes = utterance.votes or [Vote(rater, utterance.label, utterance.ratings)]
            if votes.setdefault(repr(row_votes) if rater else index, row_votes) is not row_votes:
                reason = f"{raw_corpus.rows[index].location} repeats an earlier vote of the same rater"
                raw_corpus.excluded.append(DataIssue(utterance.file, "listed twice", reason))
        cast_votes = tuple(vote for row_votes in votes.values() for vote in row_votes if not vote.is_empty)
        combined.append(_merge_rows([utterances[index] for index in indices], cast_votes, raw_corpus.rows[indices[0]]))
    return combined


def _group_rows(utterances: Sequence[Utterance], raters: Sequence[str]) -> list[list[int]]:
    """Return the row indices of each utterance, in the order of the table."""
    indices_by_id = defaultdict(list)
    for index, utterance in enumerate(utterances):
        indices_by_id[utterance.id].append(index)
    groups, regions_by_source = [], defaultdict(list)
    for indices in indices_by_id.values():
        first = utterances[indices[0]]
        if first.end is not None and raters[indices[0]]:
            regions_by_source[first.file, first.channel, first.track].append(indices)
        else:
            groups.append(indices)
    for regions in regions_by_source.values():
        groups += _match_regions(regions, utterances, raters)
    return sorted(groups, key=min)


def _match_regions(regions: list[list[int]], utterances: Sequence[Utterance], raters: Sequence[str]) -> list[list[int]]:
    """Group the regions of one recording that different raters drew around the same speech.

    Each region is a list of row indices with one time range. Two ranges that each have several raters were predefined,
    as overlapping windows are, so they stay separate.
    """
    groups: list[list[int]] = []
    open_groups: list[list[int]] = []
    for indices in sorted(regions, key=lambda indices: utterances[indices[0]].start or 0):
        region, region_raters = utterances[indices[0]], {raters[index] for index in indices}
        open_groups = [group for group in open_groups if (utterances[group[0]].end or 0) > (region.start or 0)]
        candidates = [
            (_compute_iou(utterances[group[0]], region), group)
            for group in open_groups
            if region_raters.isdisjoint(raters[index] for index in group)
            and min(len(group), len(indices)) == 1
            and len({utterances[group[0]].speaker, region.speaker} - {""}) < 2
        ]
        overlap, best_group = max(candidates, default=(0.0, []))
        if overlap >= _MIN_REGION_IOU:
            best_group += indices
        else:
            groups.append(indices)
            open_groups.append(indices)
    return list(map(sorted, groups))


def _compute_iou(first: Utterance, second: Utterance) -> float:
    """Return the intersection over union of two time ranges; it is negative if they are disjoint."""
    starts, ends = (first.start or 0, second.start or 0), (first.end or 0, second.end or 0)
    return (min(ends) - max(starts)) / (max(ends) - min(starts))


def _validate_speakers(row_groups: Sequence[Sequence[Utterance]], table: str) -> None:
    repeated = [rows for rows in row_groups if len(rows) > 1]
    conflicts = [rows for rows in repeated if len({row.speaker for row in rows} - {""}) > 1]
    if 2 * len(conflicts) > len(repeated):
        speakers = format_list(dict.fromkeys(row.speaker for row in conflicts[0]), 4)
        raise EmovoteError(
            f"{table}: the rows of {conflicts[0][0].file} are votes, but name different speakers ({speakers}). "
            "If that column names the raters, pass it as `rater`, or set `speaker` to the speaker column."
        )


def _merge_rows(rows: Sequence[Utterance], votes: tuple[Vote, ...], first_row: RawRow) -> Utterance:
    """Merge rows into one utterance with their unanimous values and the time range that best overlaps the others."""
    central = rows[0]
    if len({row.id for row in rows}) > 1:
        central = max(rows, key=lambda row: sum(_compute_iou(row, other) for other in rows))
    folds = {row.fold for row in rows} - {""}
    if len(folds) > 1:
        raise EmovoteError(
            f"{first_row.location}: the votes on {central.file} are in different folds ({format_list(sorted(folds))}). "
            "Put each recording in one fold, or name the fold column in `ignore_columns`."
        )
    group = _get_unanimous_value(row.group for row in rows if row.group != UNKNOWN_GROUP)
    return replace(
        central,
        label=find_majority_label(votes),
        ratings=compute_mean_ratings(votes, central.ratings),
        votes=votes,
        speaker=_get_unanimous_value(row.speaker for row in rows),
        gender=_get_unanimous_value(row.gender for row in rows),
        group=group or (UNKNOWN_GROUP if central.group else ""),
        fold="".join(folds),
        columns={name: _get_unanimous_value(row.columns.get(name, "") for row in rows) for name in central.columns},
    )


def _get_unanimous_value(values: Iterable[str]) -> str:
    distinct_values = set(values) - {""}
    return distinct_values.pop() if len(distinct_values) == 1 else ""


def relabel_votes(utterance: Utterance, labels: Mapping[str, str], *, recount: bool) -> Utterance:
    """Rename the votes' labels. With `recount`, the utterance gets the majority label of the renamed votes."""
    if all(labels.get(vote.label, vote.label) == vote.label for vote in utterance.votes):
        return utterance
    votes = tuple(replace(vote, label=labels.get(vote.label, vote.label)) for vote in utterance.votes)
    return replace(utterance, votes=votes, label=find_majority_label(votes) if recount else utterance.label)


def exclude_ties(corpus: Corpus, *, labelled: bool) -> Corpus:
    """Exclude and count the utterances without a majority. With `labelled=False` they stay, without a label."""
    tied = list(filter(is_tied, corpus.utterances)) if corpus.has_majority_labels else []
    if not tied:
        return corpus
    issues = [DataIssue(utterance.file, TIED_VOTES, _describe_tie(utterance)) for utterance in tied]
    summary = f"{format_count(len(tied), 'utterance')} of {len(corpus.utterances):,} with tied votes"
    notes = [*corpus.notes, f"Excluded from training and testing: {summary}."]
    if not labelled:
        return replace(corpus, warnings=[*corpus.warnings, *issues], notes=notes)
    if len(tied) == len(corpus.utterances):
        raise EmovoteError(f"{corpus.name}: it has {summary}. Add a rater, or merge classes with `merge`.")
    utterances = [utterance for utterance in corpus.utterances if not is_tied(utterance)]
    return replace(corpus, utterances=utterances, excluded=[*corpus.excluded, *issues], notes=notes, tied=tied)


def _describe_tie(utterance: Utterance) -> str:
    totals = sorted(_count_votes(utterance.votes).items(), key=lambda item: -item[1])
    time_range = "" if utterance.end is None else f" from {utterance.start:g} to {utterance.end:g} s"
    return f"its votes{time_range} are " + format_list((f"{label} ({total:g})" for label, total in totals), 6)
