"""Load corpora from any source, and give them consistent labels."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.text import format_count, format_list, normalize_name
from emovote.corpus.columns.names import find_rater_column, split_column_names
from emovote.corpus.columns.targets import read_targets
from emovote.corpus.labels import (
    build_label_notes,
    find_multilabels,
    format_label_counts,
    get_label_key,
    match_spellings,
    merge_labels,
    select_labels,
)
from emovote.corpus.options import CorpusConfig, resolve_configs
from emovote.corpus.raters import combine_rater_rows, exclude_ties, has_rater_rows, is_tied, relabel_votes
from emovote.corpus.records import PARTITIONS, Corpus, CorpusOptions, CorpusSource, DataIssue, RawCorpus, Utterance
from emovote.corpus.sources import read_source
from emovote.corpus.speakers import UNKNOWN_GROUP, read_speakers
from emovote.corpus.utterances import build_utterances, deduplicate_ids, list_columns_in_use


def load_corpora(
    sources: Sequence[CorpusSource], options: CorpusOptions, download_directory: Path, *, labelled: bool = True
) -> list[Corpus]:
    """Load one corpus per source.

    Parameters
    ----------
    sources : sequence of path, str or DataFrame
        Directories, tables, DataFrames, corpus.toml files, or names of downloadable corpora.
    options : CorpusOptions
        `classes`, `drop` and `merge` apply to all corpora together.
    download_directory : Path
        Where downloadable corpora are stored.
    labelled : bool, default=True
        If False, utterances without a label are retained, with an empty label.

    Returns
    -------
    list of Corpus
        In the order of `sources`.
    """
    corpora = []
    for config in resolve_configs(sources, options):
        requested_labels = [
            name
            for declared in (config.options, options)
            for name in (*declared.classes, *declared.merge, *declared.drop)
        ]
        corpus = _load_corpus(config, download_directory, labelled, requested_labels)
        # The caller's `merge` may still name any rater's spelling, so those are matched early only to select classes.
        selects_classes = bool(config.options.classes or config.options.drop)
        corpora += _apply_label_options([corpus], config.options, match_raters=selects_classes)
    corpora = _apply_label_options(corpora, options, match_raters=True)
    corpora = [exclude_ties(corpus, labelled=labelled) for corpus in corpora]
    corpora = [
        _clear_labels(corpus) if corpus.targets else _exclude_multilabel_rows(corpus, options, labelled)
        for corpus in corpora
    ]
    return [replace(corpus, notes=[*corpus.notes, *build_label_notes(corpus.classes)]) for corpus in corpora]


def _load_corpus(
    config: CorpusConfig, download_directory: Path, labelled: bool, requested_labels: Sequence[str]
) -> Corpus:
    source, options = config.source_name, config.options
    targets = options.target if labelled else ()
    raw_corpus = read_source(_use_target_as_label(config), download_directory)
    row_targets = read_targets(source, raw_corpus, options, requested_labels, labelled=labelled)
    utterances = [
        replace(utterance, ratings=ratings, votes=votes) if ratings or votes else utterance
        for utterance, ratings, votes in zip(
            build_utterances(source, raw_corpus, row_targets.labels, options),
            row_targets.ratings,
            row_targets.votes,
            strict=True,
        )
    ]
    utterances, vote_source = _combine_rows(source, utterances, raw_corpus, options, row_targets.vote_source)
    if vote_source and any(sum(vote.count for vote in utterance.votes) > 1 for utterance in utterances):
        statistic = "mean rating" if targets else "majority label"
        raw_corpus.notes.append(f"Each utterance has the {statistic} of its raters ({vote_source}).")
    if targets:
        utterances = _exclude_unrated(utterances, raw_corpus)
    elif any(utterance.label or is_tied(utterance) for utterance in utterances):
        utterances = _exclude_unlabelled(utterances, raw_corpus, labelled, bool(vote_source))
    utterances = _exclude_unpartitioned(utterances, raw_corpus)
    raw_corpus.notes += _describe_unknown_speakers(utterances)
    return Corpus(
        name=config.name,
        description=raw_corpus.description,
        utterances=deduplicate_ids(utterances),
        excluded=raw_corpus.excluded,
        warnings=raw_corpus.warnings,
        grouping=normalize_name(options.group or "speaker"),
        dataset_name=raw_corpus.dataset_name,
        notes=list(dict.fromkeys(raw_corpus.notes)),
        sources=raw_corpus.sources,
        targets=targets,
        has_majority_labels=bool(vote_source) and not targets,
    )


def _combine_rows(
    source: str, utterances: list[Utterance], raw_corpus: RawCorpus, options: CorpusOptions, vote_source: str
) -> tuple[list[Utterance], str]:
    """Return the deduplicated utterances, and a description of the source of their votes, if any."""
    rater_column = find_rater_column(source, raw_corpus.rows, list_columns_in_use(raw_corpus, options), options)
    raters = read_speakers([row.cells.get(rater_column or "", "") for row in raw_corpus.rows])
    has_separate_counts = not vote_source and any(utterance.votes for utterance in utterances)
    if has_separate_counts or not (any(raters) or has_rater_rows(utterances)):
        return _deduplicate_rows(utterances, raw_corpus), vote_source
    row_source = f"one row per '{rater_column}'" if any(raters) else "one row per vote, as recordings repeat"
    return combine_rater_rows(utterances, raters, raw_corpus), vote_source or row_source


def _describe_unknown_speakers(utterances: Sequence[Utterance]) -> list[str]:
    unknown_count = sum(utterance.group == UNKNOWN_GROUP for utterance in utterances)
    if not unknown_count:
        return []
    return [
        f"The speaker is missing for {format_count(unknown_count, 'utterance')}. "
        "A split by speaker keeps them in one fold, "
        "but they may belong to any of the other speakers."
    ]


def _use_target_as_label(config: CorpusConfig) -> CorpusConfig:
    """Pass the first target as `label`, because the format readers identify a corpus's table by its label column."""
    options = config.options
    if not options.target:
        return config
    rater_columns = split_column_names(options.label)
    label = ",".join([options.target[0], *rater_columns]) if len(rater_columns) > 1 else options.target[0]
    return replace(config, options=replace(options, label=label))


def _deduplicate_rows(utterances: Sequence[Utterance], raw_corpus: RawCorpus) -> list[Utterance]:
    retained: dict[tuple[str, ...], Utterance] = {}
    for utterance, row in zip(utterances, raw_corpus.rows, strict=True):
        content = (utterance.id, utterance.label, *map(str, utterance.ratings.values()))
        if retained.setdefault(content, utterance) is not utterance:
            raw_corpus.excluded.append(
                DataIssue(utterance.file, "listed twice", f"{row.location} repeats an earlier row")
            )
    return list(retained.values())


def _exclude_unlabelled(
    utterances: list[Utterance], raw_corpus: RawCorpus, labelled: bool, has_majority_labels: bool
) -> list[Utterance]:
    def has_label(utterance: Utterance) -> bool:
        """A tie is excluded only after labels are merged, which may resolve it."""
        return bool(utterance.label) or (has_majority_labels and is_tied(utterance))

    issues = [
        DataIssue(utterance.file, "unlabelled", "it has no label")
        for utterance in utterances
        if not has_label(utterance)
    ]
    if not labelled:
        raw_corpus.warnings += issues
        return utterances
    raw_corpus.excluded[:0] = issues
    return list(filter(has_label, utterances))


def _exclude_unrated(utterances: list[Utterance], raw_corpus: RawCorpus) -> list[Utterance]:
    rated = []
    for utterance in utterances:
        if all(map(math.isnan, utterance.ratings.values())):
            raw_corpus.excluded.append(DataIssue(utterance.file, "unlabelled", "it has no rating"))
        else:
            rated.append(utterance)
    return rated


def _clear_labels(corpus: Corpus) -> Corpus:
    """Clear the labels of a regression corpus, where they only select rows."""
    return replace(corpus, utterances=[replace(utterance, label="") for utterance in corpus.utterances])


def _exclude_unpartitioned(utterances: list[Utterance], raw_corpus: RawCorpus) -> list[Utterance]:
    """Exclude the rows without a partition, if the corpus has at least two partitions."""
    folds = {utterance.fold for utterance in utterances}
    if "" not in folds or len(folds & set(PARTITIONS)) < 2:
        return utterances
    reason = "it is in none of train, dev and test"
    raw_corpus.excluded += [
        DataIssue(utterance.file, "in no part", reason) for utterance in utterances if not utterance.fold
    ]
    return [utterance for utterance in utterances if utterance.fold]


def _apply_label_options(corpora: Sequence[Corpus], options: CorpusOptions, *, match_raters: bool) -> list[Corpus]:
    """Apply `merge`, match spellings, then apply `classes` and `drop`, which can therefore name a merged label."""
    classes_by_corpus = list(map(_list_labels, corpora))
    merged = merge_labels(sorted({label for classes in classes_by_corpus for label in classes}), options.merge)
    label_sets: list[set[str]] = []
    for corpus, classes in zip(corpora, classes_by_corpus, strict=True):
        labels = {merged[label] for label in classes}
        if match_raters and corpus.has_majority_labels:
            # Raters can differ in spelling as corpora do, so each spelling is matched as a source of its own.
            label_sets += [{label} for label in sorted(labels)]
        else:
            label_sets.append(labels)
    matched = match_spellings(label_sets)
    final_labels = {old: matched.get(new, new) for old, new in merged.items()}
    selected_labels = select_labels(set(final_labels.values()), matched, options) - {""}
    retained_labels = selected_labels if options.classes else selected_labels | {""}
    results = []
    for corpus, classes in zip(corpora, classes_by_corpus, strict=True):
        respellings = {
            merged[label]: final_labels[label]
            for label in classes
            if merged[label] in matched and final_labels[label] in selected_labels
        }
        results.append(_relabel_corpus(corpus, final_labels, retained_labels, respellings))
    return results


def _list_labels(corpus: Corpus) -> list[str]:
    """Return the classes, and the labels that only minority votes have."""
    vote_labels = {vote.label for utterance in corpus.utterances for vote in utterance.votes}
    return sorted({*corpus.classes, *vote_labels} - {""}, key=str.casefold)


def _relabel_corpus(
    corpus: Corpus, labels: Mapping[str, str], selected_labels: Collection[str], respellings: Mapping[str, str]
) -> Corpus:
    utterances, dropped, notes = [], [], list(corpus.notes)
    for utterance in corpus.utterances:
        label = labels.get(utterance.label, "")
        renamed = utterance if label == utterance.label else replace(utterance, label=label)
        renamed = relabel_votes(renamed, labels, recount=corpus.has_majority_labels)
        is_mapped_to_nothing = bool(utterance.label) and not label
        if (renamed.label in selected_labels and not is_mapped_to_nothing) or (
            corpus.has_majority_labels and is_tied(renamed)
        ):
            utterances.append(renamed)
        else:
            dropped.append(utterance.label or renamed.label or "no label")
    if respellings:
        pairs = format_list(f"{old} as {new}" for old, new in respellings.items())
        notes.append(f"{corpus.name}: read {pairs}, so that each emotion has one spelling.")
    if dropped:
        notes.append(f"Excluded from {corpus.name}, as requested: {format_label_counts(dropped)}.")
    return replace(corpus, utterances=utterances, notes=notes)


def _exclude_multilabel_rows(corpus: Corpus, options: CorpusOptions, labelled: bool) -> Corpus:
    """Exclude the rows with several labels, unless `classes` or `merge` names the combination as a class."""
    requested_keys = set(map(get_label_key, [*options.classes, *options.merge.values()]))
    multilabels = {label for label in find_multilabels(corpus.classes) if get_label_key(label) not in requested_keys}
    if not multilabels:
        return corpus
    affected = [utterance for utterance in corpus.utterances if utterance.label in multilabels]
    issues = [
        DataIssue(
            utterance.file, "several labels", f"'{utterance.label}' names several classes; `merge` can map it to one"
        )
        for utterance in affected
    ]
    label_counts = format_label_counts(utterance.label for utterance in affected)
    summary = f"{format_count(len(affected), 'row')} with several labels: {label_counts}"
    if not labelled:
        return replace(corpus, warnings=[*corpus.warnings, *issues])
    if 2 * len(affected) > len(corpus.utterances):
        raise EmovoteError(f"{corpus.name}: it has {summary}. Give each row one label, or map them with `merge`.")
    retained = [utterance for utterance in corpus.utterances if utterance.label not in multilabels]
    note = f"Excluded {summary}. `merge={{'OLD': 'NEW'}}` gives such rows one label."
    return replace(corpus, utterances=retained, excluded=[*corpus.excluded, *issues], notes=[*corpus.notes, note])
