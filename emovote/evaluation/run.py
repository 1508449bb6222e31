"""The result of an evaluation: its held-out votes, with their prediction table and metrics."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from emovote.core.column_names import get_vote_column
from emovote.core.display import DisplayMixin, Records
from emovote.evaluation.held_out_votes import HeldOutVotes
from emovote.evaluation.metrics import compute_run_metrics, flatten_scores, make_score_record

if TYPE_CHECKING:
    import pandas


class Run(DisplayMixin, HeldOutVotes):
    """Result of `emovote.evaluate` and `emovote.load_run`. `to_frame` returns "systems", "folds" and "repeats".

    Attributes
    ----------
    utterances : list of Utterance
        All usable utterances, which `Fold.train` and `Fold.test` index.
    folds : list of Fold
        The held-out votes of the first seed. `repeats` has one run per seed.
    split : dict
        The split's "name", its description ("words"), "speakers_seen" and "speaker_normalization".
    left_out : list of DataIssue
        The excluded files.
    path : Path or None
        The run's directory, if one was written.
    """

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        return compute_run_metrics(self)

    @property
    def predictions(self) -> "pandas.DataFrame":
        """The table of `predictions.csv`."""
        import pandas

        return pandas.DataFrame(self.build_prediction_columns())

    def build_prediction_columns(self) -> dict[str, list[Any]]:
        outputs = {get_vote_column(system): self.get_outputs(system) for system in (*self.recognizers, *self.fusions)}
        optional_columns = {
            **{name: self._get_column(name) for name in ("channel", "track", "corpus")},
            "error": [self.refusals.get(utterance.id) for utterance in self.test_utterances],
        }
        return {
            "utterance": self._get_column("id"),
            **{name: self._get_column(name) for name in ("file", "start", "end", "speaker")},
            "fold": self.fold_names.tolist(),
            **self.task.build_prediction_columns(self.y_true, {"predicted": outputs[self.fusions[0]], **outputs}),
            **{name: cells for name, cells in optional_columns.items() if any(cells)},
        }

    def _get_column(self, name: str) -> list[Any]:
        return [getattr(utterance, name) for utterance in self.test_utterances]

    def _format_headline(self) -> str:
        score = f"{self.task.score_name} {self.task.format_score(self.metrics[self.task.score_key])}"
        seeds = f", the mean of {len(self.repeats)} seeds," if self.later_folds else ""
        return f"{self.recipe['name']} on {self.corpus}, {score}{seeds} on {len(self.test_utterances):,} utterances"

    def _build_tables(self) -> Mapping[str, Records]:
        key, systems = self.task.score_key, self.metrics["systems"]
        folds = []
        for fold, score in zip(self.metrics["folds"], systems[self.fusions[0]][f"fold_{key}"], strict=True):
            fields = {column: fold[column] for column in ("training", "test", "best_single")}
            folds.append({"fold": fold["name"], **fields, key: score})
        return {
            "systems": [{"system": name, **make_score_record(self.task, scores)} for name, scores in systems.items()],
            "folds": folds,
            "repeats": [flatten_scores(scores) for scores in self.metrics["repeats"]],
        }
