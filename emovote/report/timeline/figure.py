"""A recording's timeline as a chart. The figure file and the HTML page draw their bars with the same functions."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from emovote.corpus.labels import get_canonical_emotion
from emovote.inference.formatting import OutputFormatter, PositionFormatter, RowFormatter
from emovote.inference.prediction import DOUBTFUL_PROBABILITY, UNSURE, Prediction
from emovote.inference.timelines import Tier, Timeline
from emovote.inference.windows import compute_moving_average
from emovote.report.plots import charts
from emovote.report.plots.backends import save_figure
from emovote.report.plots.charts import Axes, LinearScale
from emovote.report.plots.drawing import Color, Drawing, Rect, Text

DOUBTFUL_CAPTION = f"A pale bar is a doubtful label, with a probability under {DOUBTFUL_PROBABILITY:.0%}."

# From Okabe and Ito's colorblind-safe palette, legible on light and dark backgrounds. An emotion has the same color
# under every model.
_EMOTION_COLORS = {
    "anger": "#d5420a",
    "disgust": "#009e73",
    "fear": "#cc79a7",
    "happiness": "#e6ac00",
    "neutral": "#8a94a0",
    "sadness": "#1f83c9",
}
_EXTRA_COLORS = ("#8e6bd9", "#56c4e9", "#a5713f", "#8fb320", "#e8558a", "#2aa9a9")
_SERIES_COLORS = ("#8e6bd9", "#2aa9a9", "#a5713f", "#e8558a", "#8fb320", "#56c4e9")
_UNSURE_COLOR = "#8a94a044"  # translucent, and used only in the HTML page
_OTHER_CLASS_COLOR = "#d9d9d9"
_BAND_COLOR = "#f6f7f9"
_SCALE_FONT_SIZE = 9
_DOUBTFUL_OPACITY = 0.3
_MIN_OUTLINED_FRACTION = 0.01  # of the time axis
_INTERVAL_OPACITY = 0.27
_TICK_STEPS_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600)
_PLOT_WIDTH = 680
_TARGET_PANEL_HEIGHT = 88
_MIN_TREND_DURATION_SECONDS = 120
_MIN_TREND_WINDOW_SECONDS = 30
_TREND_WINDOW_COUNT = 15
_TREND_POINT_COUNT = 240
_TREND_MARK_OPACITY = 0.4


def assign_series_colors(names: Sequence[str]) -> dict[str, str]:
    """Return a color for each regression target or speaker. The colors of emotions come last."""
    return dict(zip(names, cycle([*_SERIES_COLORS, *_EMOTION_COLORS.values()])))


def assign_class_colors(classes: Sequence[str]) -> dict[str, str]:
    """Return a color for each class and for `UNSURE`. Only a neutral class is gray."""
    unused = dict(_EMOTION_COLORS)
    colors = {label: unused.pop(get_canonical_emotion(label) or "", "") for label in classes}
    unused.pop("neutral", None)
    fallback_colors = cycle([*_EXTRA_COLORS, *unused.values()])
    return {UNSURE: _UNSURE_COLOR} | {label: color or next(fallback_colors) for label, color in colors.items()}


def compute_time_ticks(duration_seconds: float, max_step_count: int) -> list[float]:
    """Return round times in seconds from 0 up to, but excluding, `duration_seconds`."""
    steps = (step for step in _TICK_STEPS_SECONDS if duration_seconds / step <= max_step_count)
    return np.arange(0, duration_seconds, next(steps, _TICK_STEPS_SECONDS[-1])).tolist()


def format_timestamp(seconds: float, decimals: int = 0) -> str:
    """Format a time as a media player does: 1:05, or 1:02:05."""
    minutes, remainder = divmod(round(seconds, decimals), 60)
    hours, minutes = divmod(int(minutes), 60)
    seconds_text = f"{remainder:0{3 + decimals if decimals else 2}.{decimals}f}"
    return f"{hours}:{minutes:02}:{seconds_text}" if hours else f"{minutes}:{seconds_text}"


def draw_label_bar(axes: Axes, segment: Prediction, color: str, tooltip: str = "") -> None:
    """Draw the bar of a segment's predicted class. A doubtful one is pale, with an outline if it has room for one."""
    bar = _create_probability_bar(axes, segment, segment.confidence or 0.0, color)
    axes.drawing.add(bar._replace(opacity=_DOUBTFUL_OPACITY if segment.is_doubtful else 1, tooltip=tooltip))
    if segment.is_doubtful and bar.width >= _MIN_OUTLINED_FRACTION * (axes.x.end - axes.x.start):
        axes.drawing.add(bar._replace(fill=None))


def _create_probability_bar(axes: Axes, segment: Prediction, probability: float, color: str) -> Rect:
    """Return a bar over the segment's time range. Its outline keeps a short segment visible in a long recording."""
    return axes.create_rect(segment.times, (0, probability), color)._replace(stroke=color)


def draw_values(
    axes: Axes, segments: Sequence[Prediction], target: str, color: str, tooltips: Sequence[str] = ()
) -> None:
    """Draw a thin bar at each value of `target`, a translucent box for its interval, and on a long axis the trend."""
    opacity = _TREND_MARK_OPACITY if select_trend_seconds(axes.x.ticks[-1]) else 1
    for segment, tooltip in zip(segments, tooltips or [""] * len(segments), strict=True):
        box = axes.create_rect(segment.times, segment.get_interval(target), color, _INTERVAL_OPACITY * opacity)
        box = box._replace(stroke=color, tooltip=tooltip)
        if target in segment.intervals:
            axes.drawing.add(box)
        axes.drawing.add(box._replace(y=axes.y(segment.values[target]) - 0.75, height=1.5, opacity=opacity))
    _draw_trend(axes, segments, [segment.values[target] for segment in segments], color, 2)


def select_trend_seconds(duration_seconds: float) -> float | None:
    """Return the window of the moving average, or None if the recording is short enough to read without a trend."""
    if duration_seconds < _MIN_TREND_DURATION_SECONDS:
        return None
    return max(_MIN_TREND_WINDOW_SECONDS, compute_time_ticks(duration_seconds, _TREND_WINDOW_COUNT)[1])


def _draw_trend(axes: Axes, segments: Sequence[Prediction], values: Sequence[float], color: str, width: float) -> None:
    """As in a summary, `mixed` segments count only if there are no others."""
    if window_seconds := select_trend_seconds(axes.x.ticks[-1]):
        indices = [index for index, segment in enumerate(segments) if not segment.mixed] or range(len(segments))
        segments, values = [segments[index] for index in indices], [values[index] for index in indices]
        times = np.linspace(segments[0].times.start, segments[-1].times.end, _TREND_POINT_COUNT)
        axes.draw_curve(times, compute_moving_average(segments, values, times, window_seconds), color, width)


def find_value_range(segments: Sequence[Prediction], target: str, formatter: OutputFormatter) -> tuple[float, float]:
    """Return a non-empty range that covers the prediction intervals of `target`. Class positions have a fixed one."""
    if isinstance(formatter, PositionFormatter):
        return -1, 1
    bounds = np.array([segment.get_interval(target) for segment in segments])
    return (bounds.min(), bounds.max()) if np.ptp(bounds) else (bounds.min() - 1, bounds.max() + 1)


def describe_values(formatter: OutputFormatter) -> str:
    """Return the caption of the panels of a regression head."""
    if isinstance(formatter, PositionFormatter):
        return "Arousal (calm to excited) and valence (negative to positive) are derived from the class evidence."
    return "A horizontal line is a predicted value, and its box is the 90% prediction interval."


def plot_timeline(path: Path, timeline: Timeline, columns: RowFormatter) -> None:
    """Write the figure of a timeline that has predictions, in the format that the suffix of `path` names."""
    tiers, formatter = [tier for tier in timeline.tiers if tier.segments], columns.formatter
    is_classification = formatter.kind == "classes"
    left = max(56, charts.measure_label_margin(formatter.names) if is_classification else 0)
    x = LinearScale([0, timeline.end], left, left + _PLOT_WIDTH)
    drawing = charts.create_figure(Path(timeline.file).name, x.end + 40, 22)
    captions = ["Time in minutes:seconds."]
    if is_classification:
        _draw_class_panels(drawing, x, tiers, formatter.names)
        captions.append(
            f"A bar's height is the class probability, and the predicted class is colored. {DOUBTFUL_CAPTION}"
        )
        if any(segment.label == UNSURE for tier in tiers for segment in tier.segments):
            captions.append("A segment with no colored bar is below the minimum confidence.")
    value_formatters = [head for head in columns.formatters if head.kind == "numbers"]
    if value_formatters:
        _draw_target_panels(drawing, x, tiers, value_formatters)
        captions += dict.fromkeys(map(describe_values, value_formatters))
    if trend_seconds := select_trend_seconds(timeline.end):
        captions.append(f"A curve is the moving average over {format_timestamp(trend_seconds)}.")
    charts.append_caption(drawing, " ".join(captions))
    if is_classification:
        charts.append_caption(drawing, f"Prior: {formatter.describe_prior()}. {_describe_baselines(formatter, tiers)}")
    drawing.height += 4
    save_figure(drawing, path.with_suffix(""), [path.suffix])


def _describe_baselines(formatter: OutputFormatter, tiers: Sequence[Tier]) -> str:
    descriptions = {tier.name: formatter.describe_baseline(tier.segments) for tier in tiers}
    if len(set(descriptions.values())) == 1:
        return f"Speaker baseline: {descriptions[tiers[0].name]}."
    return " ".join(f"Baseline of {name}: {description}." for name, description in descriptions.items())


def _draw_class_panels(drawing: Drawing, x: LinearScale, tiers: Sequence[Tier], classes: Sequence[str]) -> None:
    """Draw one panel per speaker, with one row per class."""
    colors, row_height = assign_class_colors(classes), 36 if len(tiers) == 1 else 28
    for tier in tiers:
        panel = charts.create_row_axes(drawing, x, drawing.height + (20 if tier.name else 4), len(classes), row_height)
        scales = [LinearScale([0, 1], panel.y(row + 0.5), panel.y(row - 0.5) + 6) for row in range(len(classes))]
        rows = [Axes(drawing, x, scale) for scale in scales]
        for axes in rows:
            _draw_probability_scale(axes)
        _draw_time_panel(panel, tier.name)
        charts.draw_row_labels(panel, classes)
        for axes, label in zip(rows, classes, strict=True):
            for segment in sorted(tier.segments, key=lambda segment: segment.label == label):
                if segment.label == label:
                    draw_label_bar(axes, segment, colors[label])
                else:
                    drawing.add(
                        _create_probability_bar(axes, segment, segment.probabilities[label], _OTHER_CLASS_COLOR)
                    )
            _draw_trend(axes, tier.segments, [segment.probabilities[label] for segment in tier.segments], Color.TEXT, 1)


def _draw_probability_scale(axes: Axes) -> None:
    """Draw a band from 0 to 100%, with a dashed line at 50% and labels on its right."""
    axes.drawing.add(axes.create_rect(axes.x.ticks, (0, 1), _BAND_COLOR))
    axes.draw_line((0, 0.5), (axes.x.ticks[-1], 0.5), _OTHER_CLASS_COLOR, 0.75, dashed=True)
    for label, baseline in (("100%", axes.y.end + 6), ("0", axes.y.start)):
        axes.drawing.add(Text(axes.x.end + 4, baseline, label, color=Color.MUTED, font_size=_SCALE_FONT_SIZE))


def _draw_target_panels(
    drawing: Drawing, x: LinearScale, tiers: Sequence[Tier], formatters: Sequence[OutputFormatter]
) -> None:
    """Draw one panel per regression target, with one color per speaker."""
    colors = assign_series_colors([tier.name for tier in tiers])
    segments = [segment for tier in tiers for segment in tier.segments]
    for formatter in formatters:
        for target in formatter.names:
            ticks, top = charts.compute_ticks(*find_value_range(segments, target, formatter), 4), drawing.height + 20
            axes = Axes(drawing, x, LinearScale(ticks, top + _TARGET_PANEL_HEIGHT, top))
            axes.draw_grid()
            axes.draw_y_labels(ticks)
            _draw_time_panel(axes, target)
            for tier in tiers:
                draw_values(axes, tier.segments, target, colors[tier.name])
    if tiers[0].name:
        charts.append_legend(drawing, [(name, charts.create_swatch(color)) for name, color in colors.items()])


def _draw_time_panel(axes: Axes, title: str) -> None:
    """Draw the title and the time axis, and extend the drawing to fit the panel."""
    ticks = compute_time_ticks(axes.x.ticks[-1], 10)
    for tick in ticks:
        axes.draw_vertical_line(tick, Color.GRID, dashed=False)
    axes.draw_x_labels(ticks, format_timestamp)
    axes.draw_title(title)
    axes.drawing.height = axes.y.start + 24
