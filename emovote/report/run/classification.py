"""The tables and figures of a classification run."""

from typing import Any

import numpy as np

from emovote.analysis.diagnostics import compute_chance_uar, compute_diversity, select_misclassifications
from emovote.evaluation.held_out_votes import BEST_SINGLE
from emovote.evaluation.run import Run
from emovote.report.plots.charts import compute_ticks, create_square_axes, plot_square_matrix
from emovote.report.plots.drawing import Drawing
from emovote.report.run.tables import ErrorList, TaskContent, build_window_voting_table
from emovote.report.tables import Scores, Table, format_percent

# The total over the figures of all systems but the decision. With many classes, only the first systems get one.
_MAX_CONFUSION_CELLS = 4000
_CLASS_METRICS = ("precision", "recall", "f1")


def build_classification_content(run: Run) -> TaskContent:
    figures = _plot_confusion_matrices(run)
    if run.metrics["calibration"]["bins"]:
        figures["calibration"] = _plot_reliability_diagram(run.metrics["calibration"]["bins"])
    oracle_score = None
    if len(run.recognizers) > 1:
        measures = compute_diversity(run)
        oracle_score = measures["oracle"]
        figures["disagreement"] = _plot_pairwise_rates("Disagreement", run.recognizers, measures["disagreement"])
        figures["double-faults"] = _plot_pairwise_rates("Double faults", run.recognizers, measures["double_faults"])
    return TaskContent(_build_tables(run), figures, _build_error_list(run), compute_chance_uar(run), oracle_score)


def _build_tables(run: Run) -> dict[str, Table]:
    scores = run.metrics["systems"][run.fusions[0]]
    tables = {"classes": _build_class_table("By class", scores)}
    tables["confusion"] = _build_confusion_table("Confusion matrix", scores)
    for name, scores_by_strategy in run.metrics["segment_voting"].items():
        tables[f"segments-{name}"] = build_window_voting_table(name, scores_by_strategy)
        for strategy, scores in scores_by_strategy.items():
            title = f"{name}, by segment" if strategy == "without" else f"{name}, {strategy} voting"
            tables[f"classes-{name}-{strategy}"] = _build_class_table(title, scores)
            tables[f"confusion-{name}-{strategy}"] = _build_confusion_table(title, scores)
    return tables


def _build_class_table(title: str, scores: Scores) -> Table:
    total_count = sum(class_scores["count"] for class_scores in scores["classes"].values())
    entries = [*scores["classes"].items(), ("weighted average", scores["weighted"] | {"count": total_count})]
    rows = [
        [label, *(format_percent(entry[key]) for key in _CLASS_METRICS), str(entry["count"])]
        for label, entry in entries
    ]
    return Table(title, ["class", "precision", "recall", "F1", "count"], rows)


def _build_confusion_table(title: str, scores: Scores) -> Table:
    rows = [[label, *map(str, row)] for label, row in zip(scores["classes"], scores["confusion"], strict=True)]
    return Table(title, ["true class", *scores["classes"]], rows)


def _build_error_list(run: Run) -> ErrorList:
    errors, rows = select_misclassifications(run), []
    for error in errors:
        utterance, predicted = run.test_utterances[error.test_index], run.task.names[error.predicted_class]
        rows.append([utterance.id, utterance.speaker, utterance.label, predicted, format_percent(error.confidence)])
    table = Table("The most confident errors", ["utterance", "speaker", "label", "predicted", "confidence"], rows, 4)
    groups = [f"{error.true_class}-{error.predicted_class}" for error in errors]
    return ErrorList(table, [error.test_index for error in errors], groups)


def _plot_confusion_matrices(run: Run) -> dict[str, Drawing]:
    classes, figures = run.task.names, {}
    other_systems = [name for name in run.systems[1:] if name != BEST_SINGLE] if len(run.recognizers) > 1 else []
    for system in [run.fusions[0], *other_systems[: _MAX_CONFUSION_CELLS // len(classes) ** 2]]:
        counts = np.array(run.metrics["systems"][system]["confusion"])
        intensities = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        title = f"{system}: true class (rows) by predicted"
        figures[f"confusion-{system.replace(':', '-')}"] = plot_square_matrix(title, classes, counts, intensities)
    return figures


def _plot_reliability_diagram(bins: list[dict[str, Any]]) -> Drawing:
    ticks = compute_ticks(0, 100)
    axes = create_square_axes("Calibration (reliability diagram)", ticks, ticks, "confidence, %", "accuracy, %")
    axes.draw_diagonal()
    max_count = max(confidence_bin["count"] for confidence_bin in bins)
    for confidence_bin in bins:
        point = 100 * np.array([[confidence_bin["confidence"], confidence_bin["accuracy"]]])
        axes.draw_points(point, radius=2 + 8 * (confidence_bin["count"] / max_count) ** 0.5, opacity=0.75)
    return axes.drawing


def _plot_pairwise_rates(measure: str, recognizers: list[str], rates: np.ndarray) -> Drawing:
    percentages = (100 * rates).round().astype(int)
    return plot_square_matrix(f"{measure}, % of utterances", recognizers, percentages, rates / (rates.max() or 1))
