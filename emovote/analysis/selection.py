"""Selection of the best voter subset, with a nested, unbiased estimate of its score."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from itertools import compress
from typing import Any

import numpy as np

from emovote.core.display import DisplayMixin, Records
from emovote.core.errors import EmovoteError
from emovote.core.text import normalize_name
from emovote.evaluation.held_out_votes import BEST_SINGLE, Fold
from emovote.evaluation.metrics import get_outputs_by_repeat, make_score_record, summarize_scores
from emovote.evaluation.run import Run
from emovote.recipes.recipe import FusionConfig, resolve_weights
from emovote.tasks.base import Scores, Task
from emovote.training.ensemble import select_complete_rows

SELECTED = "selected"
ALL_VOTERS = "everyone"


@dataclass(frozen=True)
class Selection(DisplayMixin):
    """Result of `emovote.select`. `to_frame` returns the tables "sizes", "systems" and "recognizers".

    Attributes
    ----------
    rule, weights, expected, ties, rank_by
        The fusion options under which the subsets were scored.
    split : str
        Description of the run's split.
    exhaustive : bool
        Whether every subset was scored.
    voters : list of str
        The subset to use, selected on the out-of-fold votes of all folds and repeats. It has no test score.
    systems : dict of str to dict
        Scores of "selected", "everyone" and "best-single". "selected" is the nested estimate, in which each fold
        selects a subset on its own training set.
    sizes : list of dict
        The subset, its nested scores and its cost, for each subset size.
    chosen_shares : dict of str to float
        Fraction of all folds that selected each recognizer.
    fold_panels : dict of str to list of str
        Each fold's subset in the first repeat.
    predicted : list
        The nested predictions of the first repeat, one per test utterance.
    """

    task: Task
    rule: str
    weights: str
    expected: dict[str, float]
    ties: str
    rank_by: str
    split: str
    repeats: int
    exhaustive: bool
    voters: list[str]
    systems: dict[str, Scores]
    sizes: list[dict[str, Any]]
    chosen_shares: dict[str, float]
    fold_panels: dict[str, list[str]]
    predicted: list[Any]

    @property
    def score(self) -> float:
        """The nested UAR or CCC."""
        return self.systems[SELECTED][self.task.score_key]

    @property
    def uar(self) -> float:
        return self.systems[SELECTED]["uar"]

    @property
    def best_single_uar(self) -> float:
        return self.systems[BEST_SINGLE]["uar"]

    def get_fusion_table(self) -> dict[str, Any]:
        """Return the options of the selected voters' fusion, as a recipe's `fusions.NAME` table holds them."""
        expected = {name: weight for name, weight in self.expected.items() if name in self.voters}
        table = {"rule": self.rule, "weights": self.weights, "ties": self.ties, "rank_by": self.rank_by}
        return table | {"expected": expected}

    def as_json(self) -> dict[str, Any]:
        key = self.task.score_key
        return {
            key: self.score,
            f"{key}_interval": self.systems[SELECTED][f"{key}_interval"],
            f"everyone_{key}": self.systems[ALL_VOTERS][key],
            f"best_single_{key}": self.systems[BEST_SINGLE][key],
            **{name: value for name, value in asdict(self).items() if name != "task"},
        }

    def _format_headline(self) -> str:
        score = f"nested {self.task.score_name} {self.task.format_score(self.score)}"
        return f"{score} under the rule '{self.rule}'; use {', '.join(self.voters)}"

    def _build_tables(self) -> Mapping[str, Records]:
        sizes = []
        for size in self.sizes:
            subset = {"size": len(size["voters"]), "voters": ", ".join(size["voters"])}
            sizes.append(subset | make_score_record(self.task, size) | {"cost": size["cost"]})
        return {
            "sizes": sizes,
            "systems": [
                {"system": name, **make_score_record(self.task, scores)} for name, scores in self.systems.items()
            ],
            "recognizers": [
                {"recognizer": name, "chosen_share": fraction} for name, fraction in self.chosen_shares.items()
            ],
        }


@dataclass(frozen=True)
class _SearchResult:
    """The best subset of each size, in ascending size. `best_index` locates the best; ties go to the smaller."""

    subsets: list[list[str]]
    best_index: int

    @property
    def best_subset(self) -> list[str]:
        return self.subsets[self.best_index]


@dataclass(frozen=True)
class _NestedSelection:
    """Each fold's selected subset in one repeat, the resulting test `outputs`, and the outputs per subset size."""

    subset_by_fold: dict[str, list[str]]
    outputs: np.ndarray
    outputs_by_size: np.ndarray


def select_voters(run: Run, rule: str | None, weights: str | None) -> Selection:
    """Search voter subsets under the options of the run's first fusion, which `rule` and `weights` override."""
    decision = _get_decision_table(run)
    if not rule:
        rule = decision["rule"]
        if not weights and isinstance(decision["weights"], str):  # a list of weights fits only one subset
            weights = decision["weights"]
    fusion = run.task.build_fusion(rule, weights or "equal")
    plan = _build_search_plan(run, decision, fusion.rule, fusion.weights)  # resolved for this task
    repeats = [_select_nested(repeat, plan) for repeat in run.repeats]
    overall = _search_subsets(run, *_collect_inner_votes(run, plan), plan)
    by_size = [
        summarize_scores(run, outputs) for outputs in zip(*(repeat.outputs_by_size for repeat in repeats), strict=True)
    ]
    fold_subsets = [subset for repeat in repeats for subset in repeat.subset_by_fold.values()]
    return Selection(
        task=run.task,
        rule=plan.rule,
        weights=fusion.weights,
        expected=_get_expected_weights(plan),
        ties=plan.ties,
        rank_by=plan.rank_by,
        split=run.split["words"],
        repeats=len(repeats),
        exhaustive=len(run.recognizers) <= run.task.get_exhaustive_limit(plan),
        voters=overall.best_subset,
        systems={
            SELECTED: summarize_scores(run, [repeat.outputs for repeat in repeats]),
            ALL_VOTERS: by_size[-1],
            BEST_SINGLE: summarize_scores(run, get_outputs_by_repeat(run, BEST_SINGLE)),
        },
        sizes=[
            {"voters": subset, **scores, "cost": run.compute_cost(subset)}
            for subset, scores in zip(overall.subsets, by_size, strict=True)
        ],
        chosen_shares={name: _compute_selection_frequency(name, fold_subsets) for name in run.recognizers},
        fold_panels=repeats[0].subset_by_fold,
        predicted=run.task.decode_predictions(repeats[0].outputs),
    )


def _get_decision_table(run: Run) -> dict[str, Any]:
    """Return the recipe table of the first fusion. The fusion that `base` adds has none, and takes the defaults."""
    defaults = {"rule": run.task.default_rule, "weights": "equal", "expected": {}, "ties": "best", "rank_by": "uar"}
    return defaults | run.recipe["fusions"].get(run.fusions[0].removeprefix("fusion:"), {})


def _build_search_plan(run: Run, decision: Mapping[str, Any], rule: str, weights: str) -> FusionConfig:
    """Build the plan of a fusion of all recognizers. With ties = "listed", the decision's voters come first."""
    voters = run.recognizers
    if decision["ties"] == "listed":
        patterns = [*decision["voters"], "*"]
        matches = (
            name
            for pattern in patterns
            for name in voters
            if fnmatchcase(normalize_name(name), normalize_name(pattern))
        )
        voters = list(dict.fromkeys(matches))
    plan_weights = resolve_weights(rule, weights, decision["expected"], voters)
    return FusionConfig(rule, tuple(voters), plan_weights, decision["ties"], decision["rank_by"], None)


def _get_expected_weights(plan: FusionConfig) -> dict[str, float]:
    return {} if isinstance(plan.weights, str) else dict(zip(plan.voters, plan.weights, strict=True))


def _select_nested(repeat: Run, plan: FusionConfig) -> _NestedSelection:
    """Select per fold on that fold's out-of-fold votes only: other folds' votes were fitted on its test set."""
    search_results = {
        fold.name: _search_subsets(repeat, *_get_inner_votes(repeat, fold, plan), plan) for fold in repeat.folds
    }

    def fuse_each_size(fold: Fold) -> np.ndarray:
        plans = [plan.select_voters(subset) for subset in search_results[fold.name].subsets]
        outputs = [
            repeat.fuse_fold(fold, subset_plan.voters, repeat.task.build_fusion_from_config(subset_plan))
            for subset_plan in plans
        ]
        return np.stack(outputs, 1)

    by_size = repeat.concatenate_folds(fuse_each_size).swapaxes(0, 1)  # (sizes, test utterances, classes or targets)
    best_indices = [search_results[name].best_index for name in repeat.fold_names]
    best_subsets = {name: result.best_subset for name, result in search_results.items()}
    return _NestedSelection(best_subsets, by_size[best_indices, np.arange(len(best_indices))], by_size)


def _search_subsets(run: Run, votes: np.ndarray, rows: np.ndarray, plan: FusionConfig) -> _SearchResult:
    masks, scores = run.task.find_best_subsets(votes, run.all_y_true[rows], plan)
    subsets = [list(compress(plan.voters, mask)) for mask in masks]
    return _SearchResult(subsets, int(scores.argmax()))


def _get_inner_votes(run: Run, fold: Fold, plan: FusionConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-fold votes that all voters have in a fold, and their utterance indices."""
    votes, rows = select_complete_rows(fold.inner, plan.voters, fold.train)
    if not len(rows):
        raise EmovoteError(
            f"{run.path or run.corpus}: a recognizer has no inner votes, which selection needs. "
            'Evaluate it with inner = "holdout" or "folds".'
        )
    return votes, rows


def _collect_inner_votes(run: Run, plan: FusionConfig) -> tuple[np.ndarray, np.ndarray]:
    """Collect one out-of-fold vote per utterance and repeat, from the first fold that has one."""
    by_repeat = []
    for repeat in run.repeats:
        votes, rows = _concatenate_votes([_get_inner_votes(repeat, fold, plan) for fold in repeat.folds])
        distinct_rows, first_indices = np.unique(rows, return_index=True)
        by_repeat.append((votes[:, first_indices], distinct_rows))
    return _concatenate_votes(by_repeat)


def _concatenate_votes(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    votes, rows = zip(*parts, strict=True)
    return np.concatenate(votes, axis=1), np.concatenate(rows)


def _compute_selection_frequency(recognizer: str, subsets: Sequence[list[str]]) -> float:
    return sum(recognizer in subset for subset in subsets) / len(subsets)
