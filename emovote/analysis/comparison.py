"""Comparison of the recognizers, fusions and fusion rules of one or more runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from emovote.analysis.significance import Difference, compare_pairs
from emovote.core.display import DisplayMixin, Records
from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.text import format_count
from emovote.evaluation.held_out_votes import BEST_SINGLE, Fold
from emovote.evaluation.metrics import get_outputs_by_repeat, make_score_record, summarize_scores
from emovote.evaluation.run import Run
from emovote.tasks.base import Scores, Task
from emovote.training.ensemble import select_complete_rows

Pair = tuple[str, str]


@dataclass(frozen=True)
class Comparison(DisplayMixin):
    """Result of `emovote.compare`. `to_frame` returns the tables "systems" and "differences".

    Attributes
    ----------
    task : Task
        The classes or the regression targets.
    split : dict of str to str
        Description of each run's split.
    repeats : int
        Number of repeats common to all runs. Scores are means over them.
    voters : list of str
        The recognizers that the systems `rule:NAME` fuse. A rule is fitted on each fold's training set.
    systems : dict of str to dict
        Scores by system name.
    differences : list of Difference
        Paired permutation tests.
    notes : list of str
        Warnings about unused repeats.
    """

    task: Task
    split: dict[str, str]
    repeats: int
    voters: list[str]
    systems: dict[str, Scores]
    differences: list[Difference]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "task"}

    def _format_headline(self) -> str:
        tests = [f"{test.first} against {test.second}: {test.verdict}" for test in self.differences]
        return "; ".join([format_count(len(self.systems), "system"), *tests])

    def _build_tables(self) -> Mapping[str, Records]:
        systems = [{"system": name, **make_score_record(self.task, scores)} for name, scores in self.systems.items()]
        return {"systems": systems, "differences": [difference.as_record() for difference in self.differences]}


def compare_runs(
    runs: Mapping[str, Run], pairs: Sequence[Pair], rules: Sequence[str], patterns: Sequence[str]
) -> Comparison:
    """Score all systems of `runs` and test `pairs`. `rules` fuse the recognizers that match the glob `patterns`."""
    run = _join_runs(runs) if len(runs) > 1 else next(iter(runs.values()))
    voters = _match_voters(run, patterns)
    rules = [run.task.resolve_rule(rule) for rule in rules]
    applicable_rules = _list_applicable_rules(run, voters)
    outputs = {system: get_outputs_by_repeat(run, system) for system in run.systems}
    for rule in rules or applicable_rules:
        outputs[f"rule:{rule}"] = [repeat.fuse_votes(voters, rule) for repeat in run.repeats]
    if pairs:
        pairs = [(_resolve_system(first, outputs), _resolve_system(second, outputs)) for first, second in pairs]
    elif len(runs) == 1:
        pairs = _list_pairs_within_run(run)
    else:
        pairs = _list_pairs_between_runs(runs, rules[0] if rules else _choose_joint_rule(run.task, applicable_rules))
    return Comparison(
        run.task,
        {name: member.split["words"] for name, member in runs.items() if member.fusions},
        len(run.repeats),
        voters,
        {system: summarize_scores(run, by_repeat) for system, by_repeat in outputs.items()},
        compare_pairs(run, pairs, outputs),
        _describe_unused_repeats(runs, len(run.repeats)),
    )


def compare_default_pairs(run: Run) -> list[Difference]:
    """Test the default pairs of one run. A run with a single recognizer has none."""
    pairs = _list_pairs_within_run(run) if len(run.recognizers) > 1 else []
    systems = {system for pair in pairs for system in pair}
    return compare_pairs(run, pairs, {system: get_outputs_by_repeat(run, system) for system in systems})


def _describe_unused_repeats(runs: Mapping[str, Run], used_count: int) -> list[str]:
    return [
        f"Of the {len(run.repeats)} repeats of {name}, this uses the first {used_count}, which all systems have."
        for name, run in runs.items()
        if len(run.repeats) > used_count
    ]


def _match_voters(run: Run, patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in run.recognizers):
            raise make_unknown_name_error("recognizer", pattern, run.recognizers)
    return [name for name in run.recognizers if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]


def _list_applicable_rules(run: Run, voters: Sequence[str]) -> list[str]:
    """List the applicable rules. A trained rule needs out-of-fold votes from every voter."""
    if len(voters) < 2:
        return []
    trainable = all(len(select_complete_rows(fold.inner, voters, fold.train)[1]) for fold in run.folds)
    return [rule for rule in run.task.rules if trainable or rule not in run.task.trained_rules]


def _choose_joint_rule(task: Task, applicable_rules: Sequence[str]) -> str | None:
    preferred = (task.default_rule, task.resolve_rule("mean"))
    return next((rule for rule in preferred if rule in applicable_rules), None)


def _resolve_system(name: str, systems: Collection[str]) -> str:
    """Resolve a system name that may lack its prefix, such as "svm" for "fusion:svm"."""
    for candidate in (name, f"fusion:{name}", f"rule:{name}", name.replace("/", "/fusion:")):
        if candidate in systems:
            return candidate
    raise make_unknown_name_error("system", name, systems)


def _list_pairs_within_run(run: Run) -> list[Pair]:
    """List the default pairs. They are few and fixed in advance, as each one tightens the Bonferroni correction."""
    decision, *others = run.fusions
    alternatives = ["fusion:svm", BEST_SINGLE] if "fusion:svm" in others else [BEST_SINGLE]
    return [(decision, alternative) for alternative in alternatives]


def _list_pairs_between_runs(runs: Mapping[str, Run], joint_rule: str | None) -> list[Pair]:
    first, *alternatives = (f"{name}/{(run.fusions or run.recognizers)[0]}" for name, run in runs.items())
    if joint_rule:
        alternatives.append(f"rule:{joint_rule}")
    return [(alternative, first) for alternative in alternatives]


def _join_runs(runs: Mapping[str, Run]) -> Run:
    """Join runs into one whose systems are named `RUN/SYSTEM`, aligning rows by utterance id.

    The result has the rows and folds of the first trained run, and the smallest repeat count of the trained runs.
    A saved model's outputs are reused in every repeat.
    """
    trained_names = [name for name, run in runs.items() if _is_trained(run)]
    first_name = next(iter(trained_names or runs))
    by_repeat = []
    for repeat_index in range(min((len(runs[name].repeats) for name in trained_names), default=1)):
        repeats = {name: run.repeats[repeat_index] if name in trained_names else run for name, run in runs.items()}
        by_repeat.append(_join_folds(repeats, first_name))
    return replace(runs[first_name], folds=by_repeat[0], later_folds=by_repeat[1:])


def _join_folds(runs: Mapping[str, Run], first_name: str) -> list[Fold]:
    first = runs[first_name]
    folds = [Fold(fold.name, fold.train, fold.test, {}, {}) for fold in first.folds]
    for name, run in runs.items():
        pair_name = f"{first_name} and {name}"
        rows = _align_utterances(first, run, pair_name)
        for fold in folds:
            other = _find_matching_fold(fold, run, rows, pair_name)
            for source, source_rows, joined, joined_rows in (
                (other.inner, other.train, fold.inner, fold.train),
                (other.votes, other.test, fold.votes, fold.test),
                (other.fused, other.test, fold.fused, fold.test),
            ):
                for system, values in source.items():
                    # Index -1, the extra row, receives the utterances that the first run lacks.
                    aligned = np.full((len(first.utterances) + 1, len(first.task.names)), np.nan)
                    aligned[rows[source_rows]] = values
                    joined[f"{name}/{system}"] = aligned[joined_rows]
    return folds


def _is_trained(run: Run) -> bool:
    return len(run.folds[0].train) > 0


def _find_matching_fold(fold: Fold, run: Run, rows: np.ndarray, pair_name: str) -> Fold:
    """Find the fold of `run` with the same test utterances. A saved model's single fold covers all of them."""
    for other in run.folds:
        if not _is_trained(run) or np.array_equal(np.sort(rows[other.test]), np.sort(fold.test)):
            return other
    raise EmovoteError(
        f"{pair_name} do not share their folds. Evaluate both with the same `split`, `folds` and `seed`."
    )


def _align_utterances(first: Run, run: Run, pair_name: str) -> np.ndarray:
    """Return the index in `first` of each utterance of `run`, or -1. Raise if the runs are not comparable."""
    if run.task != first.task:
        raise EmovoteError(
            f"{pair_name} have different classes or targets: {first.task.names} and {run.task.names}. "
            "Evaluate both with the same `classes` or `target`."
        )
    unmatched_ids = sorted(
        {utterance.id for utterance in first.test_utterances} ^ {utterance.id for utterance in run.test_utterances}
    )
    if unmatched_ids:
        raise EmovoteError(
            f"{pair_name} did not test the same utterances: {len(unmatched_ids)} are in only one of them, "
            f"such as {unmatched_ids[0]}."
        )
    index_by_id = {utterance.id: row for row, utterance in enumerate(first.utterances)}
    rows = np.array([index_by_id.get(utterance.id, -1) for utterance in run.utterances])
    shared = np.flatnonzero(rows >= 0)
    is_equal = np.isclose(run.all_y_true[shared], first.all_y_true[rows[shared]], equal_nan=True)
    if not is_equal.all():
        utterance = run.utterances[shared[np.nonzero(~is_equal)[0][0]]]
        raise EmovoteError(f"{pair_name} have different labels or ratings for {utterance.id}.")
    return rows
