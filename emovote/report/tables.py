"""The `Table` type that the terminal, HTML, CSV and LaTeX output share, and the formatting of scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emovote.evaluation.held_out_votes import BEST_SINGLE
from emovote.report.escaping import escape_latex, write_csv, write_latex

if TYPE_CHECKING:
    from emovote.tasks import Task

Scores = Mapping[str, Any]
Record = dict[str, str]  # one row's cells by column name


@dataclass(frozen=True)
class Table:
    """Formatted cells. The first `text_columns` columns are left-aligned text, and the others are numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    @classmethod
    def from_records(cls, title: str, records: Sequence[Record], text_columns: int = 1) -> "Table":
        """Use the union of the records' keys as the header. A missing key gives an empty cell."""
        header = list(dict.fromkeys(column for record in records for column in record))
        return cls(title, header, [[record.get(column, "") for column in header] for record in records], text_columns)

    def export(self, stem: Path) -> None:
        """Write a CSV file and a LaTeX `tabular`, at the path `stem` with ".csv" and ".tex" appended."""
        stem.parent.mkdir(parents=True, exist_ok=True)
        write_csv(stem.with_name(f"{stem.name}.csv"), [self.header, *self.rows])
        header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in (self.header, *self.rows))
        alignment = "".join("l" if index < self.text_columns else "r" for index in range(len(self.header)))
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        write_latex(stem.with_name(f"{stem.name}.tex"), lines)


def format_percent(fraction: float, sign: str = "") -> str:
    return f"{100 * fraction:{sign}.1f}"


def format_percent_interval(interval: Sequence[float] | None, sign: str = "") -> str:
    return " to ".join(format_percent(bound, sign) for bound in interval) if interval else "none"


def format_decimal(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def format_decimal_interval(interval: Sequence[float] | None) -> str:
    return " to ".join(map(format_decimal, interval)) if interval else "none"


def format_score_interval(task: "Task", interval: Sequence[float] | None, sign: str = "") -> str:
    return " to ".join(task.format_score(bound, sign) for bound in interval) if interval else "none"


def select_headline_scores(task: "Task", scores: Scores) -> Scores:
    """Return a system's entry of `metrics.json`, with the mean over seeds and its interval if the run has repeats."""
    if "repeat_mean" not in scores:
        return scores
    return {**scores, **scores["repeat_mean"], f"{task.score_key}_interval": scores["repeat_interval"]}


def format_secondary_scores(task: "Task", scores: Scores) -> Record:
    """Format the metrics that accompany the task's primary score."""
    if task.kind == "classes":
        return {"accuracy": format_percent(scores["accuracy"]), "macro-F1": format_percent(scores["macro_f1"])}
    if len(scores["ccc"]) > 1:
        return {f"CCC {target}": format_decimal(value) for target, value in scores["ccc"].items()}
    (target,) = scores["ccc"]  # a single target's CCC is the primary score itself
    return {"Pearson's r": format_decimal(scores["pearson"][target]), "MAE": format_decimal(scores["mae"][target])}


def format_scores(task: "Task", scores: Scores) -> Record:
    """Format the primary score and the secondary scores."""
    return {task.score_name: task.format_score(scores[task.score_key]), **format_secondary_scores(task, scores)}


def build_systems_table(task: "Task", systems: Mapping[str, Scores], decision: str = "") -> Table:
    """Tabulate `systems`, as stored in `metrics.json`. `decision` names the system whose predictions are final."""
    suffixes = {decision: " (the decision)", BEST_SINGLE: " (chosen on inner folds)"}
    records = [
        {"system": name + suffixes.get(name, ""), **_format_system_scores(task, select_headline_scores(task, scores))}
        for name, scores in systems.items()
    ]
    has_repeats = any("repeat_mean" in scores for scores in systems.values())
    title = "Mean over the seeds" if has_repeats else "Pooled over the test folds"
    return Table.from_records(f"{title}, in percent" if task.kind == "classes" else title, records)


def _format_system_scores(task: "Task", scores: Scores) -> Record:
    key = task.score_key
    record = {task.score_name: task.format_score(scores[key])}
    record["95% interval"] = format_score_interval(task, scores[f"{key}_interval"])
    record |= format_secondary_scores(task, scores)
    if "repeat_deviation" in scores:
        record["SD over seeds"] = task.format_score(scores["repeat_deviation"][key])
    elif len(scores.get(f"fold_{key}", ())) > 1:
        mean, deviation = scores["fold_mean"][key], scores["fold_deviation"][key]
        record[f"{task.score_name} by fold"] = f"{task.format_score(mean)} ± {task.format_score(deviation)}"
    return record
