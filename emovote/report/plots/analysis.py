"""The figures of `sweep`, `matrix` and `explain`."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby, pairwise

import numpy as np

from emovote.analysis.explanation.explainer import Explanation
from emovote.analysis.explanation.prosodic_statistics import DESCRIPTORS, FEATURE_GROUPS, LOUDNESS, list_group_columns
from emovote.evaluation.cross_corpus.matrix import Matrix, MatrixCell
from emovote.evaluation.held_out_votes import BEST_SINGLE
from emovote.evaluation.metrics import flatten_scores, make_score_record
from emovote.evaluation.run import Run
from emovote.features.acoustic.prosody import FEATURE_NAMES
from emovote.report.analysis_tables import select_sweep_metrics
from emovote.report.cross_corpus_tables import (
    format_cell_interval,
    format_cell_score,
    format_marker_legend,
    format_matrix_title,
)
from emovote.report.explanation_tables import format_trait_heading
from emovote.report.plots import charts
from emovote.report.plots.charts import (
    MAX_CELL_OPACITY,
    ROW_HEIGHT,
    Axes,
    Estimate,
    HeatmapCell,
    LinearScale,
    truncate_label,
)
from emovote.report.plots.drawing import Color, Drawing, Line, Rect, Text
from emovote.tasks import Task

# The Tableau 10 palette.
_SERIES_COLORS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
)
_SATURATION_EFFECT_SIZE = 2.5


def plot_sweep(key: str, runs: Mapping[str, Run]) -> Drawing:
    """Plot each system's scores against the values of `key`. For the PCA threshold this is the ANN paper's Figure 3."""
    first_run = next(iter(runs.values()))
    task, systems = first_run.task, _select_affected_systems(runs)
    metrics = select_sweep_metrics(task) | {task.score_name: task.score_key}
    series = {(metric, system): _get_series(runs, system, metric) for metric in metrics.values() for system in systems}
    bounds = np.array([(mean - sd, mean + sd) for points in series.values() for mean, sd in points])
    y = LinearScale(charts.compute_ticks(bounds.min(), bounds.max()), 280, 48)
    styles = {
        system: Line(0, 0, 0, 0, color, 1.5, dashed=system in first_run.fusions)
        for system, color in zip(systems, cycle(_SERIES_COLORS))
    }
    panel_width = max(280, 24 * len(runs))
    left = max(48, 0.71 * charts.measure_label_margin(list(runs)) - panel_width / len(runs) / 2)
    title = f"{first_run.recipe['name']} on {first_run.corpus}, by {key}"
    drawing = charts.create_figure(title, left + (panel_width + 24) * len(metrics), 0)
    for index, (heading, metric) in enumerate(metrics.items()):
        panel_left = left + (panel_width + 24) * index
        axes = Axes(drawing, LinearScale([-0.5, len(runs) - 0.5], panel_left, panel_left + panel_width), y)
        axes.draw_grid()
        axes.draw_title(truncate_label(heading))
        axes.draw_y_labels([] if index else y.ticks, charts.make_tick_formatter(task.format_score))
        charts.draw_column_labels(axes, list(runs))
        for system, style in styles.items():
            _draw_series(axes, series[metric, system], style)
    charts.append_legend(drawing, list(styles.items()))
    seeds = f"; mean and SD of {len(first_run.repeats)} seeds" if first_run.later_folds else ""
    charts.append_caption(drawing, f"Split: {first_run.split['words']}{seeds}.")
    return drawing


def _select_affected_systems(runs: Mapping[str, Run]) -> list[str]:
    """Return the systems common to all runs whose scores vary between them, or all common ones if none varies."""
    first, *others = (run.metrics["systems"] for run in runs.values())
    common = [name for name in first if name != BEST_SINGLE and all(name in systems for systems in others)]
    return [name for name in common if any(systems[name] != first[name] for systems in others)] or common


def _get_series(runs: Mapping[str, Run], system: str, metric: str) -> list[tuple[float, float]]:
    """Return the mean and the standard deviation over seeds for each run. With one seed the deviation is 0."""
    series = []
    for run in runs.values():
        scores = run.metrics["systems"][system]
        deviation = flatten_scores(scores["repeat_deviation"])[metric] if run.later_folds else 0.0
        series.append((make_score_record(run.task, scores)[metric], deviation))
    return series


def _draw_series(axes: Axes, series: Sequence[tuple[float, float]], style: Line) -> None:
    points = [(index, mean) for index, (mean, _) in enumerate(series)]
    for start, end in pairwise(points):
        axes.draw_line(start, end, style.color, style.width, style.dashed)
    for index, (mean, deviation) in enumerate(series):
        if deviation:
            axes.draw_line((index, mean - deviation), (index, mean + deviation), style.color, 1)
    axes.draw_points(np.array(points), 2.8, style.color)


def plot_matrix(matrix: Matrix) -> Drawing:
    """Plot the cross-corpus scores. Chance differs between cells, so the color shows the score relative to it."""
    cells = {
        (row, column): _create_matrix_cell(matrix.task, matrix.cell(train, test))
        for row, train in enumerate(matrix.rows)
        for column, test in enumerate(matrix.corpora)
    }
    title = f"{format_matrix_title(matrix)}, with 95% intervals"
    drawing = charts.plot_heatmap(title, matrix.rows, matrix.corpora, cells, row_height=60).drawing
    levels = {"chance": 0.0, "halfway": 0.5, "perfect": 1.0}
    charts.append_legend(drawing, [(label, _create_swatch(Color.PRIMARY, level)) for label, level in levels.items()])
    layout = "Rows are training sets and columns are test corpora. Outlined cells are within-corpus evaluations."
    for caption in (layout, *format_marker_legend(matrix)):
        charts.append_caption(drawing, caption)
    return drawing


def _create_matrix_cell(task: Task, cell: MatrixCell) -> HeatmapCell:
    lines = [format_cell_score(task, cell)]
    if cell.chance is not None:
        lines.append(format_cell_interval(task, cell))
        lines.append(f"{task.names_key}: {len(cell.names)}, chance {task.format_score(cell.chance)}")
    intensity = max(cell.normalize_score(task.score_key) or 0.0, 0.0)
    return HeatmapCell(lines, intensity, outlined=cell.train == cell.test)


def plot_traits(explanation: Explanation) -> Drawing:
    """Plot one panel per trait, with each class's difference from the reference and its interval."""
    differences = explanation.differences_by_name
    column_count, column_pitch, row_pitch = len(DESCRIPTORS) // 2, 220, 58 + ROW_HEIGHT * len(differences)
    left = charts.measure_label_margin(list(differences))
    title = _format_title(f"Acoustic differences from {truncate_label(explanation.against)}", explanation)
    drawing = charts.create_figure(title, left + column_pitch * column_count, 20 + 2 * row_pitch)
    for index, statistic in enumerate(DESCRIPTORS):
        estimates = [
            Estimate(difference.difference, (difference.low, difference.high), filled=difference.clear)
            for difference in [by_statistic[statistic] for by_statistic in differences.values()]
        ]
        row, column = divmod(index, column_count)
        panel_left = left + column_pitch * column
        x = LinearScale(charts.compute_estimate_ticks(estimates, 0, 3), panel_left, panel_left + column_pitch - 44)
        axes = charts.create_row_axes(drawing, x, 48 + row_pitch * row, len(estimates))
        axes.draw_title(format_trait_heading(statistic))
        charts.draw_x_grid(axes)
        charts.draw_estimates(axes, estimates, 0)
        if column == 0:
            charts.draw_row_labels(axes, list(differences))
    _append_interval_caption(drawing, explanation)
    if explanation.one_level:
        charts.append_caption(drawing, f"{format_trait_heading(LOUDNESS)}: the recordings are level-normalized.")
    return drawing


def plot_effect_sizes(explanation: Explanation) -> Drawing:
    """Plot a heat map of the standardized differences, with a row per statistic and a column per class."""
    names, cells = list(explanation.differences_by_name), {}
    for index, difference in enumerate(explanation.differences):
        column, row = divmod(index, len(FEATURE_NAMES))
        if not math.isnan(difference.effect):
            cells[row, column] = HeatmapCell(["•"] if difference.clear else [], *_map_effect_size(difference.effect))
    title = f"Effect sizes relative to {truncate_label(explanation.against)}"
    axes = charts.plot_heatmap(title, FEATURE_NAMES, names, cells, row_height=15)
    for group in FEATURE_GROUPS:
        boundary = list_group_columns([group])[-1] + 0.5
        axes.draw_line((-0.5, boundary), (len(names) - 0.5, boundary), Color.TEXT, 0.8)
    legend = []
    for effect_size in (-_SATURATION_EFFECT_SIZE, -1, 1, _SATURATION_EFFECT_SIZE):
        intensity, color = _map_effect_size(effect_size)
        legend.append((f"{effect_size:+g}", _create_swatch(color, intensity)))
    charts.append_legend(axes.drawing, legend)
    charts.append_caption(axes.drawing, "Color: difference in standard deviations. Dots: corrected p < 0.05.")
    return axes.drawing


def _map_effect_size(effect_size: float) -> tuple[float, str]:
    """Return the intensity and the color on a diverging scale."""
    return min(abs(effect_size) / _SATURATION_EFFECT_SIZE, 1), Color.HIGHLIGHT if effect_size > 0 else Color.PRIMARY


def plot_ablation(explanation: Explanation) -> Drawing:
    """Plot, for each recognizer, the score lost without each feature group and the score with that group alone."""
    task, ablations = explanation.task, explanation.losses
    estimates = [
        Estimate(ablation.loss, (ablation.low, ablation.high), filled=ablation.clear) for ablation in ablations
    ]
    scores = [0, *(score for ablation in ablations for score in (ablation.alone, ablation.score))]
    left = charts.measure_label_margin(list(FEATURE_GROUPS))
    loss_scale = LinearScale(charts.compute_estimate_ticks(estimates, 0, 4), left, left + 280)
    score_scale = LinearScale(charts.compute_ticks(min(scores), max(scores), 4), left + 330, left + 610)
    title = _format_title("Feature ablation: recognizers retrained and tested on the same folds", explanation)
    drawing = charts.create_figure(title, score_scale.end + 24, 24)
    for recognizer, group in groupby(range(len(ablations)), lambda index: ablations[index].recognizer):
        indices, top = list(group), drawing.height + 40
        loss_axes, score_axes = (
            charts.create_row_axes(drawing, x, top, len(indices)) for x in (loss_scale, score_scale)
        )
        drawing.add(Text(4, top - 24, truncate_label(recognizer), color=Color.PRIMARY))
        for axes in (loss_axes, score_axes):
            charts.draw_x_grid(axes, charts.make_tick_formatter(task.format_score))
        loss_axes.draw_title(f"{task.score_name} lost without the group")
        charts.draw_row_labels(loss_axes, [ablations[index].group for index in indices])
        charts.draw_estimates(loss_axes, [estimates[index] for index in indices], 0)
        score_axes.draw_title(f"{task.score_name} with the group alone (dashed: all groups)")
        charts.draw_bars(score_axes, [ablations[index].alone for index in indices], Color.SECONDARY)
        score_axes.draw_vertical_line(ablations[indices[0]].score, Color.TEXT)
        drawing.height = loss_axes.y.start + 26
    _append_interval_caption(drawing, explanation)
    return drawing


def _create_swatch(color: str, intensity: float) -> Rect:
    return charts.create_swatch(color, max(MAX_CELL_OPACITY * intensity, 0.04))


def _format_title(subject: str, explanation: Explanation) -> str:
    return f"{subject} ({truncate_label(explanation.corpus)})"


def _append_interval_caption(drawing: Drawing, explanation: Explanation) -> None:
    caption = f"Lines: 95% intervals over {explanation.units}, corrected for multiple comparisons."
    charts.append_caption(drawing, f"{caption} Filled markers: p < 0.05.")
