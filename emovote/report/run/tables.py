"""The tables of an evaluation run that both tasks or the terminal use."""

from collections.abc import Mapping
from dataclasses import dataclass

from emovote.analysis.diagnostics import compute_contributions
from emovote.core.text import format_list
from emovote.evaluation.held_out_votes import BEST_SINGLE
from emovote.evaluation.run import Run
from emovote.report.plots.drawing import Drawing
from emovote.report.tables import (
    Scores,
    Table,
    build_systems_table,
    format_decimal,
    format_decimal_interval,
    format_percent,
    format_scores,
)

_MAX_LISTED_SPEAKERS = 30
_GROUP_COLUMNS = {"speakers": "speaker", "genders": "gender", "corpora": "corpus"}  # by file stem
_REGRESSION_METRICS = {"ccc": "CCC", "pearson": "Pearson's r", "mae": "MAE"}


@dataclass(frozen=True)
class ErrorList:
    """The errors that the report lists, one per row of `table`.

    `test_indices` index the run's test utterances. The page filters by `groups`: confusion matrix cells, or targets.
    """

    table: Table
    test_indices: list[int]
    groups: list[str]


@dataclass(frozen=True)
class TaskContent:
    """The content of a report that depends on the task. `tables` and `figures` are keyed by file stem.

    `oracle_score` is the score of always selecting a correct voter, which is defined only for classification.
    """

    tables: dict[str, Table]
    figures: dict[str, Drawing]
    errors: ErrorList
    chance_score: float
    oracle_score: float | None = None


def build_common_tables(run: Run) -> dict[str, Table]:
    """Return the task-independent tables by file stem. Some have no rows."""
    selection_rates = run.metrics["kept_features"]
    excluded_files = [[issue.file, issue.kind, issue.reason] for issue in run.left_out]
    return {
        "results": _build_results_table(run),
        "folds": _build_folds_table(run),
        "fold-means": _build_dispersion_table(run, "fold"),
        "repeats": _build_repeats_table(run),
        "repeat-means": _build_dispersion_table(run, "repeat"),
        **{stem: _build_group_table(run, column) for stem, column in _GROUP_COLUMNS.items()},
        **{f"kept-{name}": _build_feature_selection_table(name, rates) for name, rates in selection_rates.items()},
        "contributions": _build_contributions_table(run),
        "refused": Table("Refused, and counted as errors", ["utterance", "cause"], list(run.refusals.items()), 2),
        "left-out": Table("Excluded files", ["file", "fault", "reason"], excluded_files, 3),
    }


def build_terminal_tables(run: Run) -> list[Table]:
    """Return the non-empty tables that `evaluate` prints."""
    if run.task.kind == "classes":
        details = [build_window_voting_table(name, scores) for name, scores in run.metrics["segment_voting"].items()]
    else:
        details = [build_targets_table(run)]
    return [table for table in (_build_results_table(run), *details, _build_group_table(run, "corpus")) if table.rows]


def select_reported_systems(run: Run) -> dict[str, Scores]:
    """Order the systems for display, decision first. With one recognizer, omit the systems that only repeat it."""
    systems, (decision, *other_fusions) = run.metrics["systems"], run.fusions
    order = [decision, BEST_SINGLE, *other_fusions, *run.recognizers]
    if len(run.recognizers) == 1:
        order = run.recognizers if systems[decision] == systems[BEST_SINGLE] else [decision, *run.recognizers]
    return {name: systems[name] for name in order}


def build_window_voting_table(recognizer: str, scores_by_strategy: Mapping[str, Scores]) -> Table:
    """Compare the strategies that combine a CNN's predictions for the windows of an utterance."""
    rows = [
        [
            strategy,
            format_percent(scores["accuracy"]),
            format_percent(scores["uar"]),
            *map(format_percent, scores["weighted"].values()),
        ]
        for strategy, scores in scores_by_strategy.items()
    ]
    return Table(f"{recognizer}: segment voting", ["voting", "accuracy", "UAR", "precision", "recall", "F1"], rows)


def build_targets_table(run: Run) -> Table:
    """Use one row per target and metric, so that the table fits a terminal for any number of targets."""
    scores, coverage = run.metrics["systems"][run.fusions[0]], run.metrics["coverage"]
    rows = []
    for target in run.task.names:
        for key, metric in _REGRESSION_METRICS.items():
            interval = format_decimal_interval(scores[f"{key}_interval"][target])
            rows.append([target, metric, format_decimal(scores[key][target]), interval])
        if coverage["observed"][target] is not None:
            rows.append([target, f"{coverage['level']:.0%} margin", format_decimal(coverage["margin"][target]), ""])
            rows.append([target, "% within the margin", format_percent(coverage["observed"][target]), ""])
    title = "By target, for the first seed" if len(run.repeats) > 1 else "By target"
    return Table(title, ["target", "measure", "value", "95% interval"], rows, 2)


def _build_results_table(run: Run) -> Table:
    return build_systems_table(run.task, select_reported_systems(run), run.fusions[0])


def _build_group_table(run: Run, column: str) -> Table:
    """Tabulate the decision's scores by `column`, which is "speaker", "gender" or "corpus"."""
    records = [
        {column: name, **format_scores(run.task, scores), "count": str(scores["count"])}
        for name, scores in run.metrics[f"by_{column}"].items()
    ]
    return Table.from_records(f"By {column}", records)


def _build_feature_selection_table(recognizer: str, selection_rates: Mapping[str, float]) -> Table:
    rows = [[feature, format_percent(rate)] for feature, rate in selection_rates.items()]
    return Table(f"Features selected by {recognizer}", ["feature", "% of folds"], rows)


def _build_folds_table(run: Run) -> Table:
    task, decision, records = run.task, run.fusions[0], []
    scores = run.metrics["systems"][decision][f"fold_{task.score_key}"]
    for fold, score in zip(run.metrics["folds"], scores, strict=True):
        speakers, weights = fold["test_speakers"], fold["panels"][decision]
        record = {
            "fold": fold["name"],
            "test speakers": format_list(speakers, _MAX_LISTED_SPEAKERS) if speakers else "not known",
            "best on inner folds": fold["best_single"],
            "the decision's voters (weights)": ", ".join(f"{voter} ({weights[voter]:.2f})" for voter in weights),
            "training": str(fold["training"]),
            "test": str(fold["test"]),
            task.score_name: task.format_score(score),
        }
        records.append(record)
    return Table.from_records("Folds", records, 4)


def _build_dispersion_table(run: Run, unit: str) -> Table:
    """Tabulate the mean and SD over `unit`, "fold" or "repeat", which papers often report instead of pooled scores."""
    count, records = len(run.folds if unit == "fold" else run.repeats), []
    for name, scores in select_reported_systems(run).items() if count > 1 else ():
        means, deviations = (format_scores(run.task, scores[f"{unit}_{key}"]) for key in ("mean", "deviation"))
        records.append({"system": name, **means, **{f"SD of {column}": cell for column, cell in deviations.items()}})
    return Table.from_records(f"Mean and standard deviation over the {count} {unit}s", records)


def _build_repeats_table(run: Run) -> Table:
    repeats = run.metrics["repeats"] if len(run.repeats) > 1 else []
    records = [{"seed": str(repeat["seed"]), **format_scores(run.task, repeat)} for repeat in repeats]
    return Table.from_records("By seed", records)


def _build_contributions_table(run: Run) -> Table:
    gains = compute_contributions(run) if len(run.recognizers) > 1 else {}
    rows = [[name, run.task.format_score(gain, "+")] for name, gain in gains.items()]
    title = "Leave-one-out contribution to the mean of all votes (exploratory)"
    return Table(title, ["recognizer", run.task.score_name], rows)
