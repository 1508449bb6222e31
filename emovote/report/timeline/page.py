"""A self-contained HTML page, without scripts, that shows the timelines of several recordings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from emovote import __version__
from emovote.corpus.utterances import find_common_directory
from emovote.inference.formatting import OutputFormatter, RegressionFormatter, RowFormatter
from emovote.inference.prediction import DOUBTFUL_PROBABILITY, Prediction
from emovote.inference.timelines import (
    Moment,
    Tier,
    Timeline,
    average_values,
    make_summarizer,
    sum_overlap_seconds,
    sum_talk_seconds,
)
from emovote.report.plots.backends import render_svg
from emovote.report.plots.charts import Axes, LinearScale
from emovote.report.plots.drawing import Color, Drawing
from emovote.report.templating import create_template_environment
from emovote.report.timeline.figure import (
    DOUBTFUL_CAPTION,
    assign_class_colors,
    assign_series_colors,
    compute_time_ticks,
    describe_values,
    draw_label_bar,
    draw_values,
    find_value_range,
    format_timestamp,
    select_trend_seconds,
)

_STRIP_WIDTH, _STRIP_HEIGHT = 1000, 52
_MAX_TICK_STEP_COUNT = 5  # fits a phone's screen
_MAX_TICK_POSITION = 0.86  # as a fraction of the axis; a later label would overflow


class _Strip(NamedTuple):
    """A plot without axes. The page writes `low` and `high` beside its bottom and its top."""

    heading: str
    svg: Markup
    low: str
    high: str


class _StripRenderer(ABC):
    """Draws one head's predictions for one speaker as horizontal strips."""

    def __init__(self, formatter: OutputFormatter, timelines: Sequence[Timeline]) -> None:
        self._formatter, self._timelines = formatter, timelines

    @property
    @abstractmethod
    def caption(self) -> str: ...

    @abstractmethod
    def draw_strips(self, segments: Sequence[Prediction], duration_seconds: float) -> list[_Strip]: ...

    @abstractmethod
    def build_legend(self, segments: Sequence[Prediction]) -> list[tuple[str, str]]:
        """Return (text, color) entries that summarize `segments`."""

    def format_moment(self, moment: Moment) -> str:
        return moment.text

    def _format_tooltip(self, segment: Prediction) -> str:
        return f"{_format_time_range(*segment.times)} {self._formatter.describe_outputs(segment)}"


class _ClassStripRenderer(_StripRenderer):
    @property
    def caption(self) -> str:
        return (
            "Each bar is a speech segment. Its color is the predicted class, and its height that class's probability. "
            f"{DOUBTFUL_CAPTION} In text, such a label has a question mark."
        )

    def draw_strips(self, segments: Sequence[Prediction], duration_seconds: float) -> list[_Strip]:
        """Draw rarer classes last, so that ten seconds of one class stay visible in an hour of another."""
        axes, colors = _create_strip_axes(duration_seconds, (0, 1)), assign_class_colors(self._formatter.names)
        ranks = {label: rank for rank, label in enumerate(self._get_class_fractions(segments))}
        for segment in sorted(segments, key=lambda segment: ranks[segment.label or ""]):
            draw_label_bar(axes, segment, colors[segment.label or ""], self._format_tooltip(segment))
        return [_Strip("", _render_strip(axes.drawing), "0", "100%")]

    def build_legend(self, segments: Sequence[Prediction]) -> list[tuple[str, str]]:
        colors, fractions = assign_class_colors(self._formatter.names), self._get_class_fractions(segments)
        return [(f"{label} {_format_fraction(fraction)}", colors[label]) for label, fraction in fractions.items()]

    def format_moment(self, moment: Moment) -> str:
        return f"{moment.name}? {moment.score:.0%}" if round(moment.score, 2) < DOUBTFUL_PROBABILITY else moment.text

    def _get_class_fractions(self, segments: Sequence[Prediction]) -> dict[str, float]:
        """Return each predicted class's fraction of the talk time, in descending order."""
        summary = make_summarizer(self._formatter).compute_overall_cells(segments)
        fractions = {segment.label or "": summary[f"share_{segment.label}"] or 0.0 for segment in segments}
        return dict(sorted(fractions.items(), key=lambda item: -item[1]))


class _TargetStripRenderer(_StripRenderer):
    _formatter: RegressionFormatter

    @property
    def caption(self) -> str:
        return describe_values(self._formatter)

    def draw_strips(self, segments: Sequence[Prediction], duration_seconds: float) -> list[_Strip]:
        strips, tooltips = [], list(map(self._format_tooltip, segments))
        trend_seconds = select_trend_seconds(duration_seconds)
        suffix = f", with its moving average over {format_timestamp(trend_seconds)}" if trend_seconds else ""
        for target, color in assign_series_colors(self._formatter.names).items():
            axes = _create_strip_axes(duration_seconds, self._value_ranges[target], padding=2)
            draw_values(axes, segments, target, color, tooltips)
            low, high = (self._formatter.format_number(bound, target) for bound in self._value_ranges[target])
            strips.append(_Strip(target + suffix, _render_strip(axes.drawing), low, high))
        return strips

    def build_legend(self, segments: Sequence[Prediction]) -> list[tuple[str, str]]:
        mean, colors = average_values(segments, self._formatter), assign_series_colors(self._formatter.names)
        return [(f"mean {name} {self._formatter.format_value(mean, name)}", color) for name, color in colors.items()]

    @cached_property
    def _value_ranges(self) -> dict[str, tuple[float, float]]:
        """One range per target for the whole page, so that speakers and recordings are comparable."""
        segments = [segment for timeline in self._timelines for tier in timeline.tiers for segment in tier.segments]
        return {target: find_value_range(segments, target, self._formatter) for target in self._formatter.names}


_RENDERERS: dict[str, type[_StripRenderer]] = {"classes": _ClassStripRenderer, "numbers": _TargetStripRenderer}


def write_timeline_page(path: Path, timelines: Sequence[Timeline], columns: RowFormatter, model_name: str) -> None:
    renderers = [_RENDERERS[formatter.kind](formatter, timelines) for formatter in columns.formatters]
    directory = find_common_directory([timeline.file for timeline in timelines])
    recordings = [
        {
            "name": timeline.file.removeprefix(directory),
            "duration": format_timestamp(timeline.end) if timeline.end else "",
            "has_predictions": timeline.has_predictions,
            "ticks": _build_ticks(timeline.end),
            "speakers": [_build_speaker_context(tier, timeline.end, renderers, columns) for tier in timeline.tiers],
        }
        for timeline in timelines
    ]
    template = create_template_environment().get_template("timelines.html")
    html = template.render(
        recordings=recordings,
        directory=directory,
        caption=" ".join(dict.fromkeys(renderer.caption for renderer in renderers)),
        has_overlap=any(
            segment.overlap for timeline in timelines for tier in timeline.tiers for segment in tier.segments
        ),
        prior=columns.formatter.describe_prior(),
        model_name=model_name,
        version=__version__,
    )
    path.write_text(html, "utf-8", "backslashreplace")


def _build_speaker_context(
    tier: Tier, duration_seconds: float, renderers: Sequence[_StripRenderer], columns: RowFormatter
) -> dict[str, Any]:
    segments = tier.segments
    context = {"name": tier.name, "errors": tier.errors, "segments": [], "moments": []}
    if not segments:
        return context
    overlap = sum_overlap_seconds(segments)
    return context | {
        "talk_time": format_timestamp(sum_talk_seconds(segments), 1),
        "overlap": _format_fraction(overlap / sum_talk_seconds(segments)) if overlap else "",
        "baseline": columns.formatter.describe_baseline(segments),
        "legends": [renderer.build_legend(segments) for renderer in renderers],
        "strips": [strip for renderer in renderers for strip in renderer.draw_strips(segments, duration_seconds)],
        "overlap_strip": _render_strip(_draw_overlap_strip(segments, duration_seconds)),
        "moments": [
            {
                "start": format_timestamp(moment.start),
                "time_range": _format_time_range(moment.start, moment.end),
                "text": renderers[0].format_moment(moment),
            }
            for moment in make_summarizer(columns.formatter).find_highlights(segments)
        ],
        "segments": [
            {
                "time_range": _format_time_range(*segment.times),
                "texts": [formatter.describe_outputs(segment) for formatter in columns.formatters],
                "overlap": _format_fraction(segment.overlap) if segment.overlap else "",
            }
            for segment in segments
        ],
    }


def _render_strip(drawing: Drawing) -> Markup:
    return Markup(render_svg(drawing, fluid=True))


def _create_strip_axes(duration_seconds: float, value_range: Sequence[float], padding: float = 0) -> Axes:
    drawing = Drawing("Predictions over time; the segment list has them as text", _STRIP_WIDTH, _STRIP_HEIGHT)
    x = LinearScale([0, duration_seconds], 0, _STRIP_WIDTH)
    return Axes(drawing, x, LinearScale(value_range, _STRIP_HEIGHT - padding, padding))


def _draw_overlap_strip(segments: Sequence[Prediction], duration_seconds: float) -> Drawing:
    axes = _create_strip_axes(duration_seconds, (0, 1))
    axes.drawing.title = "Overlapped speech"
    for segment in segments:
        if segment.overlap:
            axes.drawing.add(axes.create_rect(segment.times, (0, 1), Color.TEXT, 0.25 + 0.75 * segment.overlap))
    return axes.drawing


def _build_ticks(duration_seconds: float) -> list[tuple[float, str]]:
    """Return (position in percent, label) for each tick of the time axis."""
    return [
        (round(100 * tick / duration_seconds, 2), format_timestamp(tick))
        for tick in compute_time_ticks(duration_seconds, _MAX_TICK_STEP_COUNT)
        if tick < _MAX_TICK_POSITION * duration_seconds
    ]


def _format_time_range(start_seconds: float, end_seconds: float) -> str:
    return f"{format_timestamp(start_seconds, 1)}\N{EN DASH}{format_timestamp(end_seconds, 1)}"


def _format_fraction(fraction: float) -> str:
    """Format a fraction that is known to be positive before rounding."""
    return "under 1%" if fraction < 0.005 else f"{fraction:.0%}"
