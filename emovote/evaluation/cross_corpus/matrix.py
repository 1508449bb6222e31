"""The result of a cross-corpus evaluation."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from emovote.core.display import DisplayMixin, Records
from emovote.core.errors import make_unknown_name_error
from emovote.evaluation.held_out_votes import HeldOutVotes
from emovote.evaluation.metrics import get_outputs_by_repeat, make_score_record, summarize_scores
from emovote.tasks.base import Scores, Task

POOLED_ROW_NAME = "all the others"


@dataclass(frozen=True)
class MatrixCell:
    """The result of training on one row's corpora and testing on one corpus.

    Attributes
    ----------
    train, test : str
        The names of the row and of the test corpus.
    words : str
        Whether test speakers were seen in training, or why `scores` is empty.
    scores : dict
        The scores and their interval.
    names : list of str
        The classes or targets that were tested.
    chance : float or None
        The score of a constant prediction.
    utterances, refused, copies : int
        Numbers of test utterances, of rejected ones, and of those excluded as duplicates of training data.
    speakers_seen : bool or None
        Whether test speakers were seen in training; None if unknown.
    """

    train: str
    test: str
    words: str
    scores: Scores = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    chance: float | None = None
    utterances: int = 0
    refused: int = 0
    copies: int = 0
    speakers_seen: bool | None = None

    @classmethod
    def from_run(cls, train: str, run: HeldOutVotes, duplicate_count: int = 0) -> Self:
        """Build the cell from the first fusion of a run on the test corpus."""
        outputs = get_outputs_by_repeat(run, run.fusions[0])
        return cls(
            train,
            run.corpus,
            run.split["words"],
            summarize_scores(run, outputs),
            names=[name for name, count in run.task.count_targets(run.y_true).items() if count],
            chance=run.task.score(run.y_true, np.ones_like(outputs[0])),
            utterances=len(run.test_utterances),
            refused=int(np.isnan(outputs[0]).any(1).sum()),
            copies=duplicate_count,
            speakers_seen=run.split["speakers_seen"],
        )

    def normalize_score(self, score_key: str) -> float | None:
        """Rescale the score so that chance is 0 and a perfect score is 1. Return None if the cell has no score."""
        return None if self.chance is None else (self.scores[score_key] - self.chance) / (1 - self.chance)


@dataclass
class Matrix(DisplayMixin):
    """Result of `emovote.matrix`. `to_frame` returns the tables "cells" and "grid".

    Attributes
    ----------
    task : Task
        The first corpus's task, which determines the score.
    repeats : int
        Number of seeds. Scores are means over them.
    cells : list of Cell
        One cell per training set and test corpus, in row-major order.
    notes, confounds : list
        Those of the corpora's own runs.
    path : Path or None
        The output directory, if one was written.
    """

    task: Task
    recipe: str
    seed: int
    repeats: int
    cells: list[MatrixCell]
    notes: list[str]
    confounds: list[dict[str, Any]]
    path: Path | None = None

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(cell.train for cell in self.cells))

    @property
    def corpora(self) -> list[str]:
        return list(dict.fromkeys(cell.test for cell in self.cells))

    def cell(self, train: str, test: str) -> MatrixCell:
        """Return the cell of the row `train` and the corpus `test`."""
        for cell in self.cells:
            if (cell.train, cell.test) == (train, test):
                return cell
        raise (
            make_unknown_name_error("row", train, self.rows)
            if test in self.corpora
            else make_unknown_name_error("corpus", test, self.corpora)
        )

    def score(self, train: str, test: str) -> float | None:
        """Return the UAR or CCC of one cell, or None if it has no score."""
        return self.cell(train, test).scores.get(self.task.score_key)

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in ("task", "path")}

    def to_cell_records(self) -> Records:
        """Return the rows of `matrix.csv`."""
        records = [self._build_record(cell) for cell in self.cells]
        columns = max(records, key=len)  # a cell without scores has fewer columns
        return [{column: record.get(column) for column in columns} for record in records]

    def _build_record(self, cell: MatrixCell) -> dict[str, Any]:
        scores = make_score_record(self.task, cell.scores) if cell.scores else {}
        main_score = scores.pop(self.task.score_key, None)
        return {
            "train": cell.train,
            "test": cell.test,
            self.task.score_name.lower(): main_score,
            **{key: value for key, value in scores.items() if not key.startswith("fold_")},
            **{key: getattr(cell, key) for key in ("chance", "utterances", "refused", "copies", "speakers_seen")},
            self.task.names_key: "; ".join(cell.names),
            "remark": cell.words,
        }

    def _format_headline(self) -> str:
        return f"{self.task.score_name} of {self.recipe} across {', '.join(self.corpora)}"

    def _build_tables(self) -> Mapping[str, Records]:
        grid = [{"train": row} | {test: self.score(row, test) for test in self.corpora} for row in self.rows]
        return {"cells": self.to_cell_records(), "grid": grid}
