"""The tables and figures of a regression run."""

import math
import re
from collections.abc import Sequence

import numpy as np

from emovote.analysis.diagnostics import (
    TargetPredictions,
    collect_target_predictions,
    compute_error_correlations,
    compute_region_means,
    compute_speaker_means,
    group_pairs_by_speaker,
    select_regression_errors,
    stack_targets,
)
from emovote.core.text import normalize_name
from emovote.evaluation.run import Run
from emovote.report.plots.charts import (
    Axes,
    LinearScale,
    compute_ticks,
    create_figure,
    create_square_axes,
    plot_square_matrix,
    truncate_label,
    truncate_labels,
)
from emovote.report.plots.drawing import Color, Drawing, Text
from emovote.report.run.tables import ErrorList, TaskContent, build_targets_table
from emovote.report.tables import Table, format_decimal

_MAX_PLOTTED_TARGETS = 6
_MAX_POINTS, _MAX_SPEAKER_MEANS, _MAX_POINTS_PER_SPEAKER = 800, 100, 60
_MAX_SPEAKER_PANELS, _PANELS_PER_ROW, _PANEL_SIZE = 24, 4, 80


def build_regression_content(run: Run) -> TaskContent:
    targets = collect_target_predictions(run)
    figures = {}
    for index, target in enumerate(targets[:_MAX_PLOTTED_TARGETS], 1):
        stem = f"{index}-" + re.sub(r"\W+", "-", target.name)[:40]
        figures[f"predicted-{stem}"] = _plot_predictions(run, target)
        if run.metrics["by_speaker"]:
            figures[f"speakers-{stem}"] = _plot_predictions_by_speaker(run, target)
    valence, arousal = _find_target(targets, "valence", "pleasure"), _find_target(targets, "arousal", "activation")
    if valence and arousal and len(points := stack_targets(valence, arousal)):
        figures["plane"] = _plot_valence_arousal_plane(valence, arousal, points)
    if len(run.recognizers) > 1:
        correlations = compute_error_correlations(run)
        percentages = (100 * correlations).round().astype(int)
        title = "Correlation of the errors, %"
        figures["error-correlation"] = plot_square_matrix(title, run.recognizers, percentages, correlations.clip(0, 1))
    return TaskContent({"targets": build_targets_table(run)}, figures, _build_error_list(run, targets), chance_score=0)


def _build_error_list(run: Run, targets: Sequence[TargetPredictions]) -> ErrorList:
    errors, rows = select_regression_errors(run, targets), []
    for error in errors:
        utterance, values = run.test_utterances[error.test_index], (error.true_value, error.predicted_value)
        rows.append([utterance.id, utterance.speaker, error.target, *map(format_decimal, values)])
    table = Table("The largest errors", ["utterance", "speaker", "target", "rated", "predicted"], rows, 3)
    groups = [str(run.task.names.index(error.target)) for error in errors]
    return ErrorList(table, [error.test_index for error in errors], groups)


def _plot_predictions(run: Run, target: TargetPredictions) -> Drawing:
    ccc, ticks = run.metrics["systems"][run.fusions[0]]["ccc"][target.name], _compute_target_ticks(target)
    title = f"{truncate_label(target.name)}: CCC {format_decimal(ccc)}"
    axes = create_square_axes(title, ticks, ticks, "rated", "predicted")
    axes.draw_diagonal()
    axes.draw_points(_sample_points(target.pairs, _MAX_POINTS), 2.2, opacity=0.35)
    axes.draw_points(_sample_points(compute_speaker_means(run, target), _MAX_SPEAKER_MEANS), 3.2, Color.HIGHLIGHT)
    return axes.drawing


def _plot_predictions_by_speaker(run: Run, target: TargetPredictions) -> Drawing:
    """Plot one panel per speaker, by descending CCC. Of many speakers, plot those at evenly spaced ranks."""
    pairs_by_speaker = group_pairs_by_speaker(run, target)
    scores = {speaker: run.metrics["by_speaker"][speaker]["ccc"][target.name] for speaker in pairs_by_speaker}
    ranking = sorted(scores, key=lambda speaker: -scores[speaker])
    ranks = np.linspace(0, len(ranking) - 1, min(len(ranking), _MAX_SPEAKER_PANELS)).round().astype(int)
    column_pitch, row_pitch = _PANEL_SIZE + 12, _PANEL_SIZE + 28
    title = f"{truncate_label(target.name)}: predicted against rated, with CCC"
    row_count = math.ceil(len(ranks) / _PANELS_PER_ROW)
    drawing = create_figure(title, 36 + column_pitch * _PANELS_PER_ROW, 44 + row_pitch * row_count)
    ticks = _compute_target_ticks(target)
    limits = [ticks[0], ticks[-1]]
    for index, rank in enumerate(ranks):
        speaker, (row, column) = ranking[rank], divmod(index, _PANELS_PER_ROW)
        left, top = 36 + column_pitch * column, 44 + row_pitch * row
        axes = Axes(drawing, LinearScale(limits, left, left + _PANEL_SIZE), LinearScale(limits, top + _PANEL_SIZE, top))
        axes.draw_grid()
        axes.draw_diagonal()
        axes.draw_points(_sample_points(pairs_by_speaker[speaker], _MAX_POINTS_PER_SPEAKER), 1.6, opacity=0.6)
        axes.draw_y_labels(limits if column == 0 else [])
        axes.draw_title(speaker if len(speaker) <= 11 else f"…{speaker[-10:]}")
        drawing.add(Text(axes.x.end - 3, axes.y.start - 4, f"{scores[speaker]:.2f}", "end", Color.HIGHLIGHT))
    return drawing


def _plot_valence_arousal_plane(valence: TargetPredictions, arousal: TargetPredictions, points: np.ndarray) -> Drawing:
    """Plot the `points` of `stack_targets`, with a line from each region's mean rating to its mean prediction."""
    x_ticks, y_ticks = _compute_target_ticks(valence), _compute_target_ticks(arousal)
    x_label, y_label = truncate_labels([valence.name, arousal.name])
    axes = create_square_axes("Rated (gray) and predicted (blue)", x_ticks, y_ticks, x_label, y_label)
    sample = _sample_points(points, _MAX_POINTS // 2)
    axes.draw_points(sample[:, 0], 2.2, Color.MUTED, 0.3)
    axes.draw_points(sample[:, 1], 2.2, Color.PRIMARY, 0.4)
    for rated, predicted in compute_region_means(points):
        axes.draw_line(rated, predicted, Color.HIGHLIGHT)
        axes.draw_points(predicted[None], 3.6, Color.HIGHLIGHT)
    return axes.drawing


def _find_target(targets: Sequence[TargetPredictions], *keywords: str) -> TargetPredictions | None:
    return next(
        (target for target in targets if any(keyword in normalize_name(target.name) for keyword in keywords)), None
    )


def _compute_target_ticks(target: TargetPredictions) -> list[float]:
    return compute_ticks(target.pairs.min(), target.pairs.max(), 8)


def _sample_points(points: np.ndarray, max_count: int) -> np.ndarray:
    """Sample at random, because a fixed stride could alias with the order of the corpus."""
    return np.random.default_rng(0).permutation(points)[:max_count]
