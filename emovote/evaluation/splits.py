"""Cross-validation splits: the test set of each fold, and the utterances that may be trained on."""

import logging
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

import numpy as np

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.folds import assign_folds, group_indices_by_value
from emovote.corpus.records import Corpus, Utterance
from emovote.corpus.speakers import get_speaker_key

log = logging.getLogger(__name__)

SPLITS = ("speaker", "loso", "column", "random", "holdout", "corpus")
MAX_REPEATS = 100
NO_SPLIT = "none"
_HOLDOUT_STRIDE = 10
_MAX_RARE_GROUP_SIZE, _MAX_LOGGED_MERGES, _NAME_SEARCH_RADIUS = 2, 5, 50


@dataclass(frozen=True)
class SplitOptions:
    """The requested split options. With `split=None`, official partitions are used, or else speaker folds."""

    split: str | None = None
    folds: int = 5
    seed: int = 0
    repeats: int = 1

    def __post_init__(self) -> None:
        if self.split not in (None, NO_SPLIT, *SPLITS):
            raise make_unknown_name_error("split", str(self.split), SPLITS)
        if self.folds < 2:
            raise EmovoteError(f"`folds` must be 2 or more, not {self.folds}.")
        if not 0 <= self.seed < 2**32:
            raise EmovoteError(f"`seed` must be between 0 and {2**32 - 1}, not {self.seed}.")
        if not 1 <= self.repeats <= MAX_REPEATS:
            raise EmovoteError(f"`repeats` must be between 1 and {MAX_REPEATS}, not {self.repeats}.")

    @property
    def seeds(self) -> list[int]:
        return [(self.seed + index) % 2**32 for index in range(self.repeats)]


@dataclass(frozen=True)
class Split:
    """`tests` maps each fold's name to its test indices. A fold trains on the rest of the `trainable` indices.

    `grouped` is true if no group spans two folds. The `dev` indices are scored separately.
    """

    name: str
    description: str
    test_sets: dict[str, np.ndarray]
    trainable: np.ndarray
    grouped: bool
    dev: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @property
    def has_dev(self) -> bool:
        return len(self.dev) > 0


def validate_split(protocol: SplitOptions, utterances: Sequence[Utterance], grouping: str) -> None:
    """Raise if the utterances' metadata does not allow the split. No audio is read."""
    name = protocol.split or "speaker"
    if name == "corpus" and not utterances[0].corpus:
        raise EmovoteError(
            '`split="corpus"` holds out one of several corpora, so name two or more. '
            'If one table holds them all, pass `group=COLUMN` and `split="loso"`.'
        )
    if _is_fixed(protocol, utterances):
        return
    utterances = [utterances[row] for row in _exclude_test_partition(utterances).tolist()]
    if name in ("speaker", "loso"):
        if not any(utterance.group for utterance in utterances):
            raise EmovoteError(
                f"The corpus does not name each recording's {grouping}, so test speakers cannot be held out. Either "
                """name them, in a column 'speaker' or with `pattern="{speaker}_{label}_*"`, or pass """
                '`split="random"`, which overestimates the score on new speakers.'
            )
        _validate_column(grouping, {utterance.group: utterance for utterance in reversed(utterances)})
    if name == "column":
        if not any(utterance.fold for utterance in utterances):
            raise EmovoteError("""`split="column"` needs a table with a 'fold' column.""")
        _validate_column("fold", {utterance.fold: utterance for utterance in reversed(utterances)})


def _validate_column(column: str, first_by_value: dict[str, Utterance]) -> None:
    if "" in first_by_value:
        raise EmovoteError(
            f"{first_by_value[''].file} has no {column}, though others do. Fill it in or remove the row."
        )
    if len(first_by_value) < 2:
        remedy = "" if column == "fold" else ' Add more, or pass `split="random"`.'
        value = next(iter(first_by_value))
        raise EmovoteError(f"One {column} ('{value}') is too few: this split needs two or more.{remedy}")


def make_split(protocol: SplitOptions, utterances: Sequence[Utterance], grouping: str, strata: np.ndarray) -> Split:
    """Build folds stratified by `strata`. An official test partition is never trained on, whatever the split."""
    validate_split(protocol, utterances, grouping)
    if _is_fixed(protocol, utterances):
        return _make_fixed_split(utterances, with_test=protocol.split != NO_SPLIT)
    usable_indices = _exclude_test_partition(utterances)
    split = _assign_folds(
        protocol, [utterances[row] for row in usable_indices.tolist()], grouping, strata[usable_indices]
    )
    if len(usable_indices) == len(utterances):
        return split
    tests = {name: usable_indices[rows] for name, rows in split.test_sets.items()}
    return replace(
        split,
        description=f"{split.description}, without the corpus's test part",
        test_sets=tests,
        trainable=usable_indices,
    )


def _has_partitions(utterances: Sequence[Utterance]) -> bool:
    folds = {utterance.fold for utterance in utterances}
    return "train" in folds and not folds.isdisjoint(["dev", "test"])


def _exclude_test_partition(utterances: Sequence[Utterance]) -> np.ndarray:
    has_partitions = _has_partitions(utterances)
    return np.flatnonzero([not (has_partitions and utterance.fold == "test") for utterance in utterances])


def _is_fixed(protocol: SplitOptions, utterances: Sequence[Utterance]) -> bool:
    return protocol.split in (None, "column", NO_SPLIT) and _has_partitions(utterances)


def _make_fixed_split(utterances: Sequence[Utterance], *, with_test: bool) -> Split:
    """Use the official partitions. Among several corpora, one without partitions is used entirely for training."""
    partitions = np.array([utterance.fold for utterance in utterances])
    dev, test = np.flatnonzero(partitions == "dev"), np.flatnonzero(partitions == "test")
    trainable = np.flatnonzero(~np.isin(partitions, ["dev", "test"]))
    grouped = all(utterances[row].group for row in trainable.tolist())
    if not with_test:
        return Split(NO_SPLIT, "no test", {}, trainable, grouped)
    if not len(test):
        description = "the corpus's dev part, after training on its train part"
        return Split("column", description, {"dev": dev}, trainable, grouped)
    description = "the corpus's test part, after training on its train part"
    return Split("column", description, {"test": test}, trainable, grouped, dev)


def _assign_folds(protocol: SplitOptions, utterances: Sequence[Utterance], grouping: str, strata: np.ndarray) -> Split:
    name, all_indices = protocol.split or "speaker", np.arange(len(utterances))
    groups = np.array([utterance.group for utterance in utterances])
    if name == NO_SPLIT:
        return Split(name, "no test", {}, all_indices, all(groups))
    if name == "holdout":
        tests = {"0": _select_holdout(strata, groups, protocol.seed)}
        return Split(name, f"one holdout of a tenth of each {grouping}'s utterances", tests, all_indices, False)
    if name == "corpus":
        tests = _group_indices(np.array([utterance.corpus for utterance in utterances]))
        return Split(name, f"leave one corpus out, {len(tests)} folds", tests, all_indices, all(groups))
    if name == "column":
        fold_names = np.array([utterance.fold for utterance in utterances])
        tests = _group_indices(fold_names)
        is_grouped = all(groups) and len(set(zip(groups, fold_names, strict=True))) == len(set(groups))
        return Split(name, f"the table's {len(tests)} folds", tests, all_indices, is_grouped)
    if name == "random":
        tests = _group_indices(assign_folds(strata, None, protocol.folds, protocol.seed))
        return Split(name, f"{len(tests)} random folds, stratified by class", tests, all_indices, False)
    groups = _merge_rare_groups(groups, grouping) if name == "speaker" else groups
    group_count = len(set(groups))
    if name == "loso":
        return Split(name, f"leave one {grouping} out, {group_count} folds", _group_indices(groups), all_indices, True)
    description = f"{protocol.folds} folds of whole {grouping}s"
    if group_count < protocol.folds:
        description = f"one fold per {grouping}, as there are only {group_count}"
        log.warning("There are only %d %ss, so each is a fold of its own.", group_count, grouping)
    return Split(
        name,
        description,
        _group_indices(assign_folds(strata, groups, protocol.folds, protocol.seed)),
        all_indices,
        True,
    )


def _merge_rare_groups(groups: np.ndarray, grouping: str) -> np.ndarray:
    """Assign each group of at most 2 utterances, often a typo, to the larger group with the most similar name."""
    sizes = Counter(groups.tolist())
    large_groups = sorted(name for name, size in sizes.items() if size > _MAX_RARE_GROUP_SIZE)
    rare_groups = [name for name, size in sizes.items() if size <= _MAX_RARE_GROUP_SIZE]
    if len(large_groups) < 2 or sum(sizes[name] for name in large_groups) < len(groups) / 2:
        return groups  # most groups are small
    merged_into = {rare: _find_most_similar(rare, large_groups) for rare in rare_groups}
    for rare in rare_groups[:_MAX_LOGGED_MERGES]:
        log.warning(
            "The %s '%s' has very few files, so it shares its fold with '%s'.", grouping, rare, merged_into[rare]
        )
    return np.array([merged_into.get(name, name) for name in groups.tolist()])


def _find_most_similar(name: str, names: Sequence[str]) -> str:
    """Return the most similar of the sorted `names`. Only nearby ones are compared, which keeps the cost linear."""
    position = bisect_left(names, name)
    nearby = names[max(position - _NAME_SEARCH_RADIUS, 0) : position + _NAME_SEARCH_RADIUS]
    same_id = [other for other in nearby if get_speaker_key(other) == get_speaker_key(name)]
    return (same_id or get_close_matches(name, nearby, n=1, cutoff=0))[0]


def make_test_corpus_split(utterances: Sequence[Utterance], test: Corpus) -> Split:
    """Test on the utterances of `test`, and train on all others outside an official test partition."""
    test_utterances = set(test.utterances)
    is_test = np.array([utterance in test_utterances for utterance in utterances])
    others = np.flatnonzero(~is_test)
    trainable = others[_exclude_test_partition([utterances[row] for row in others.tolist()])]
    grouped = all(utterances[row].group for row in trainable.tolist())
    description = f"a test on another corpus, {test.name}"
    return Split("test", description, {"test": np.flatnonzero(is_test)}, trainable, grouped)


def _group_indices(values: np.ndarray) -> dict[str, np.ndarray]:
    """Group the indices by value, in natural order: 2 before 10."""
    rows = {str(value): rows for value, rows in group_indices_by_value(values).items()}
    return {name: rows[name] for name in sorted(rows, key=lambda name: (len(name), name))}


def _select_holdout(labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Select every tenth row in order of group and class, which stratifies by both."""
    rng = np.random.default_rng(seed)
    order = np.lexsort((rng.random(len(labels)), labels, groups))
    offset = rng.integers(min(_HOLDOUT_STRIDE, len(labels)))
    return np.sort(order[offset::_HOLDOUT_STRIDE])


def exclude_test_overlap(test: np.ndarray, utterances: Sequence[Utterance], recordings: np.ndarray) -> np.ndarray:
    """Return all indices except `test`, its duplicates, and utterances that overlap a test utterance in a file."""
    allowed = ~np.isin(recordings, recordings[test])
    starts, ends = defaultdict(list), defaultdict(list)
    for row in test:
        starts[_get_audio_key(utterances[row])].append(utterances[row].start or 0)
        ends[_get_audio_key(utterances[row])].append(utterances[row].end or np.inf)
    for times in (*starts.values(), *ends.values()):
        times.sort()
    for row, utterance in enumerate(utterances):
        if allowed[row] and _get_audio_key(utterance) in starts:
            # There is no overlap if every test range that starts before this one's end has ended by its start.
            started_count = bisect_left(starts[_get_audio_key(utterance)], utterance.end or np.inf)
            allowed[row] = started_count == bisect_right(ends[_get_audio_key(utterance)], utterance.start or 0)
    return np.flatnonzero(allowed)


def _get_audio_key(utterance: Utterance) -> tuple[str, str]:
    """Identify an utterance's audio. Embedded audio has only a name, which another corpus may also use."""
    return utterance.file, "" if utterance.audio is None else utterance.corpus
