"""The held-out votes of every recognizer, by fold, from which any ensemble can be scored without retraining."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from emovote.core.errors import make_unknown_name_error
from emovote.corpus.records import DataIssue, Utterance
from emovote.fusion.regression.engine import compute_limits
from emovote.tasks import Task
from emovote.training.ensemble import Ensemble, select_complete_rows, sort_voters

BEST_SINGLE = "best-single"


@dataclass
class Fold:
    """The votes of one fold. A vote has shape (utterances, classes or targets), and NaN for a rejected utterance.

    Attributes
    ----------
    train, test : ndarray of int
        Indices into the run's utterances.
    inner : dict of str to ndarray
        Each recognizer's out-of-fold votes for `train`.
    votes, fused : dict of str to ndarray
        Each recognizer's and each fusion's votes for `test`.
    panels : dict of str to dict
        Each fusion's weights, by voter.
    segments : dict of str to dict
        A CNN's per-window "probabilities", and their "counts" per utterance.
    refusals : dict of str to str
        The reason for each rejection, by utterance id.
    best : str
        The top-ranked recognizer of a saved model, whose `inner` is empty; otherwise "".
    kept : dict of str to list of str
        The features that each recognizer selected.
    margins : ndarray of shape (targets,) or None
        Half-width of the first fusion's prediction interval.
    """

    name: str
    train: np.ndarray
    test: np.ndarray
    inner: dict[str, np.ndarray]
    votes: dict[str, np.ndarray]
    fused: dict[str, np.ndarray] = field(default_factory=dict)
    panels: dict[str, dict[str, float]] = field(default_factory=dict)
    segments: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    best: str = ""
    kept: dict[str, list[str]] = field(default_factory=dict)
    margins: np.ndarray | None = None


@dataclass
class HeldOutVotes:
    """The stored fields of a `Run`, and the arrays derived from them.

    `costs` has the CPU seconds per second of audio, by recognizer and step. `dev` is the dev partition of a fixed
    split, predicted by its only fold's model. `later_folds` has the folds of the further repeats, whose seeds follow
    `seed`. Everything else describes the first seed; see `repeats`.
    """

    corpus: str
    task: Task
    recipe: dict[str, Any]
    split: dict[str, Any]
    seed: int
    utterances: list[Utterance]
    folds: list[Fold]
    left_out: list[DataIssue] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    costs: dict[str, dict[str, float]] = field(default_factory=dict)
    path: Path | None = None
    dev: Fold | None = None
    confounds: list[dict[str, Any]] = field(default_factory=list)
    later_folds: list[list[Fold]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    known_corpora: list[str] = field(default_factory=list)

    @cached_property
    def repeats(self) -> list[Self]:
        """One run per seed."""
        if not self.later_folds:
            return [self]
        by_seed = enumerate([self.folds, *self.later_folds], self.seed)
        return [replace(self, seed=seed, folds=folds, later_folds=[], dev=None) for seed, folds in by_seed]

    @property
    def classes(self) -> list[str]:
        return self.task.names

    @property
    def recognizers(self) -> list[str]:
        return list(self.folds[0].votes)

    @property
    def fusions(self) -> list[str]:
        """The fusions' system names. The first is the decision."""
        return list(self.folds[0].fused)

    @property
    def systems(self) -> list[str]:
        return [*self.fusions, BEST_SINGLE, *self.recognizers]

    @property
    def rules(self) -> dict[str, str]:
        """The rule that each of the recipe's fusions used in this task."""
        return {f"fusion:{name}": self.task.resolve_rule(plan["rule"]) for name, plan in self.recipe["fusions"].items()}

    @cached_property
    def all_y_true(self) -> np.ndarray:
        """The class indices or the ratings of all utterances."""
        return self.task.encode_targets(self.utterances)

    @cached_property
    def _corpus_order(self) -> np.ndarray:
        return np.argsort(np.concatenate([fold.test for fold in self.folds]))

    def concatenate_folds(self, get_values: Callable[[Fold], Any]) -> np.ndarray:
        """Concatenate `get_values(fold)`, which has one row per test utterance, over the folds in corpus order."""
        return np.concatenate([get_values(fold) for fold in self.folds])[self._corpus_order]

    @cached_property
    def test_utterances(self) -> list[Utterance]:
        return [self.utterances[row] for row in self.concatenate_folds(lambda fold: fold.test)]

    @cached_property
    def y_true(self) -> np.ndarray:
        """The class indices or the ratings of the test utterances."""
        return self.concatenate_folds(lambda fold: self.all_y_true[fold.test])

    @property
    def labels(self) -> np.ndarray:
        """Each test utterance's index in `classes`, of shape (utterances,)."""
        return self.y_true

    @property
    def interval_half_widths(self) -> np.ndarray:
        """Half-widths of the decision's prediction intervals, of shape (utterances, targets); NaN where unknown."""
        missing = np.full(len(self.task.names), np.nan)
        return self.concatenate_folds(
            lambda fold: np.tile(missing if fold.margins is None else fold.margins, (len(fold.test), 1))
        )

    @property
    def rating_limits(self) -> np.ndarray:
        """The lowest and highest training rating of each tested utterance's fold, of shape (utterances, targets, 2)."""

        def get_fold_limits(fold: Fold) -> np.ndarray:
            return np.tile(
                [compute_limits(ratings) for ratings in self.all_y_true[fold.train].T], (len(fold.test), 1, 1)
            )

        return self.concatenate_folds(get_fold_limits)

    @cached_property
    def refusals(self) -> dict[str, str]:
        """The reason for each rejected test utterance, by id."""
        return {utterance_id: reason for fold in self.folds for utterance_id, reason in fold.refusals.items()}

    @cached_property
    def fold_names(self) -> np.ndarray:
        return self.concatenate_folds(lambda fold: [fold.name] * len(fold.test))

    @cached_property
    def resampling_groups(self) -> np.ndarray:
        """Each test utterance's resampling group for intervals and tests: its speaker, or else itself."""
        return _assign_resampling_groups(self.test_utterances)

    @property
    def resampling_unit(self) -> str:
        return "speakers" if all(utterance.speaker for utterance in self.test_utterances) else "utterances"

    def average_statistics(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return each resampling group's sufficient statistics, averaged over the `outputs` of all repeats."""
        rows = [repeat.concatenate_folds(lambda fold: fold.test) for repeat in self.repeats]
        tested_rows = np.unique(np.concatenate(rows))
        groups = np.zeros(len(self.utterances), int)
        groups[tested_rows] = _assign_resampling_groups([self.utterances[row] for row in tested_rows])
        pairs = zip(rows, outputs, strict=True)
        return np.mean(
            [
                self.task.compute_statistics(self.all_y_true[test], y_pred, groups[test], groups.max() + 1)
                for test, y_pred in pairs
            ],
            0,
        )

    def rank_voters(self, fold: Fold, voters: Sequence[str]) -> list[str]:
        """Sort `voters` by their out-of-fold score on the fold's training set, best first."""
        return sort_voters(self.task, fold.inner, voters, self.all_y_true[fold.train])

    def find_best_recognizer(self, fold: Fold) -> str:
        rankable = [name for name in self.recognizers if not np.isnan(fold.inner[name]).all()]
        return fold.best or self.rank_voters(fold, rankable or self.recognizers)[0]

    def get_outputs(self, system: str) -> np.ndarray:
        """Return the probabilities or the predicted values of `system`; see `probabilities`."""
        if system not in self.systems:
            raise make_unknown_name_error("system", system, self.systems)
        if system == BEST_SINGLE:
            return self.concatenate_folds(lambda fold: fold.votes[self.find_best_recognizer(fold)])
        return self.concatenate_folds(lambda fold: (fold.votes | fold.fused)[system])

    def probabilities(self, system: str) -> np.ndarray:
        """Return a system's held-out class probabilities.

        Parameters
        ----------
        system : str
            A recognizer's name, "fusion:NAME" or "best-single".

        Returns
        -------
        ndarray of shape (test utterances, classes)
            In corpus order. A rejected utterance has NaN.
        """
        return self.get_outputs(system)

    def fuse_fold(self, fold: Fold, voters: Sequence[str], fusion: Any) -> np.ndarray:
        """Fit `fusion` on the fold's out-of-fold votes, and return its outputs for the test set."""
        inner = select_complete_rows(fold.inner, voters, self.all_y_true[fold.train])
        return Ensemble(list(voters), fusion.fit(*inner)).fuse(fold.votes)

    def fuse_votes(self, voters: Sequence[str], rule: str, weights: str = "equal") -> np.ndarray:
        """Return the test outputs of `voters` under `rule`. No recognizer is retrained."""
        for voter in voters:
            if voter not in self.recognizers:
                raise make_unknown_name_error("recognizer", voter, self.recognizers)
        return self.concatenate_folds(lambda fold: self.fuse_fold(fold, voters, self.task.build_fusion(rule, weights)))

    def compute_cost(self, voters: Sequence[str]) -> float:
        """Return the CPU seconds that `voters` take per second of audio, counting a shared step once."""
        steps: dict[str, float] = {}
        for voter in voters:
            steps |= self.costs.get(voter, {})
        return sum(steps.values())


def serialize_issue(issue: DataIssue) -> dict[str, str]:
    """Return an entry of `left_out`, as the run file and `metrics.json` store it."""
    return {"file": issue.file, "kind": issue.kind, "reason": issue.reason}


def _assign_resampling_groups(utterances: Sequence[Utterance]) -> np.ndarray:
    speakers = [utterance.speaker for utterance in utterances]
    return np.unique(speakers, return_inverse=True)[1] if all(speakers) else np.arange(len(speakers))
