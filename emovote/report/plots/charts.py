"""Axes and generic charts. With short labels, a chart fits a phone's screen and one column of a paper."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emovote.report.plots.drawing import (
    FONT_SIZE,
    SMALL_FONT_SIZE,
    Circle,
    Color,
    Drawing,
    Line,
    Polyline,
    Rect,
    Text,
    estimate_text_width,
)

ROW_HEIGHT = 22
# Above this opacity, a heat map's text has too little contrast in the light or the dark theme.
MAX_CELL_OPACITY = 0.52
_MAX_LABEL_LENGTH = 26
_MIN_CELL_WIDTH = 34
_LINE_HEIGHT = 14

NumberFormatter = Callable[[float], str]


@dataclass(frozen=True)
class LinearScale:
    """Maps data values from `ticks[0]` to `ticks[-1]` onto drawing coordinates from `start` to `end`."""

    ticks: Sequence[float]
    start: float
    end: float

    def __call__(self, value: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return self.start + fraction * (self.end - self.start)

    @property
    def center(self) -> float:
        return (self.start + self.end) / 2


class Estimate(NamedTuple):
    """One row of a forest plot. A value or an interval that is NaN is not drawn."""

    value: float
    interval: Sequence[float]
    color: str = Color.PRIMARY
    filled: bool = True


class HeatmapCell(NamedTuple):
    """`lines` after the first are set in the small font. `intensity` runs from 0 to 1."""

    lines: Sequence[str]
    intensity: float
    color: str = Color.PRIMARY
    outlined: bool = False


@dataclass(frozen=True)
class Axes:
    """A rectangular plot area of `drawing`. The methods take data values, not drawing coordinates."""

    drawing: Drawing
    x: LinearScale
    y: LinearScale

    def draw_grid(self) -> None:
        self.drawing.add(*(Line(self.x(tick), self.y.start, self.x(tick), self.y.end) for tick in self.x.ticks))
        self.drawing.add(*(Line(self.x.start, self.y(tick), self.x.end, self.y(tick)) for tick in self.y.ticks))

    def draw_x_labels(self, ticks: Sequence[float], format_tick: NumberFormatter = "{:g}".format) -> None:
        self.drawing.add(*(Text(self.x(tick), self.y.start + 16, format_tick(tick), "middle") for tick in ticks))

    def draw_y_labels(self, ticks: Sequence[float], format_tick: NumberFormatter = "{:g}".format) -> None:
        self.drawing.add(*(Text(self.x.start - 6, self.y(tick) + 4, format_tick(tick), "end") for tick in ticks))

    def draw_title(self, title: str) -> None:
        self.drawing.add(Text(self.x.start, self.y.end - 6, title))

    def draw_diagonal(self) -> None:
        self.drawing.add(Line(self.x.start, self.y.start, self.x.end, self.y.end, Color.MUTED, dashed=True))

    def draw_vertical_line(self, value: float, color: str = Color.MUTED, dashed: bool = True) -> None:
        self.drawing.add(Line(self.x(value), self.y.start, self.x(value), self.y.end, color, dashed=dashed))

    def draw_points(self, points: np.ndarray, radius: float, color: str = Color.PRIMARY, opacity: float = 1) -> None:
        self.drawing.add(*(Circle(self.x(x), self.y(y), radius, color, opacity) for x, y in points.tolist()))

    def draw_line(
        self, start: Sequence[float], end: Sequence[float], color: str, width: float = 2, dashed: bool = False
    ) -> None:
        self.drawing.add(Line(self.x(start[0]), self.y(start[1]), self.x(end[0]), self.y(end[1]), color, width, dashed))

    def draw_curve(self, x: np.ndarray, y: np.ndarray, color: str, width: float = 2) -> None:
        """Connect the points (x, y), with a gap wherever `y` is NaN."""
        for run in np.ma.clump_unmasked(np.ma.masked_invalid(y)):
            points = list(zip(map(self.x, x[run].tolist()), map(self.y, y[run].tolist()), strict=True))
            self.drawing.add(Polyline(points, color, width))

    def create_rect(self, x_range: Sequence[float], y_range: Sequence[float], fill: str, opacity: float = 1) -> Rect:
        (left, right), (top, bottom) = sorted(map(self.x, x_range)), sorted(map(self.y, y_range))
        return Rect(left, top, right - left, bottom - top, fill, opacity)


def compute_ticks(low: float, high: float, max_step_count: int = 6) -> list[float]:
    """Return round numbers that cover the range from `low` to `high` in about `max_step_count` steps or fewer."""
    min_step = ((high - low) or 1) / max_step_count
    power = 10 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    return [index * step for index in range(first, last + 1)]


def compute_estimate_ticks(estimates: Sequence[Estimate], reference: float, max_step_count: int) -> list[float]:
    """Return ticks that cover `reference` and every value and interval."""
    values = [reference, *(value for estimate in estimates for value in (estimate.value, *estimate.interval))]
    return compute_ticks(np.nanmin(values), np.nanmax(values), max_step_count)


def make_tick_formatter(format_value: NumberFormatter) -> NumberFormatter:
    """Return a formatter in the unit of `format_value` that drops trailing zeros."""
    return lambda tick: f"{float(format_value(tick)):g}"


def truncate_label(label: str) -> str:
    """Elide the middle of a long label, because labels often differ only at one end."""
    half = _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half]}…{label[1 - half :]}"


def truncate_labels(labels: Sequence[str]) -> list[str]:
    """Truncate each label. If two then collide, number all of them."""
    truncated = list(map(truncate_label, labels))
    if len(set(truncated)) == len(truncated):
        return truncated
    return [f"{index}. {text}" for index, text in enumerate(truncated, 1)]


def measure_label_margin(labels: Sequence[str]) -> int:
    """Return the left margin that `labels` need as row labels."""
    return round(14 + max(map(estimate_text_width, truncate_labels(labels))))


def create_figure(title: str, width: float, height: float) -> Drawing:
    """Return a drawing with `title` at the top left, widened if the title needs it."""
    return Drawing(title, max(width, estimate_text_width(title) + 8), height, [Text(4, 16, title)])


def create_square_axes(
    title: str, x_ticks: Sequence[float], y_ticks: Sequence[float], x_label: str, y_label: str
) -> Axes:
    """Return labeled axes with a grid, in a new figure."""
    axes = Axes(create_figure(title, 340, 346), LinearScale(x_ticks, 56, 326), LinearScale(y_ticks, 300, 30))
    axes.draw_grid()
    axes.draw_x_labels(x_ticks)
    axes.draw_y_labels(y_ticks)
    axes.drawing.add(Text(axes.x.center, 338, x_label, "middle"))
    axes.drawing.add(Text(14, axes.y.center, y_label, "middle", rotation_degrees=90))
    return axes


def create_row_axes(drawing: Drawing, x: LinearScale, top: float, row_count: int, row_height: int = ROW_HEIGHT) -> Axes:
    """Return axes whose y value is the row index, with row 0 at the top."""
    return Axes(drawing, x, LinearScale([row_count - 0.5, -0.5], top + row_height * row_count, top))


def draw_row_labels(axes: Axes, labels: Sequence[str]) -> None:
    truncated = truncate_labels(labels)
    axes.draw_y_labels(range(len(labels)), lambda row: truncated[int(row)])


def draw_column_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Label the x values 0, 1, 2 and so on, rotated if the labels would overlap. Extend the drawing to fit them."""
    labels = truncate_labels(labels)
    label_width = max(map(estimate_text_width, labels))
    if label_width + 4 <= axes.x(1) - axes.x(0):
        axes.draw_x_labels(range(len(labels)), lambda column: labels[int(column)])
        label_height = 0.0
    else:
        for column, label in enumerate(labels):
            axes.drawing.add(Text(axes.x(column) + 4, axes.y.start + 12, label, "end", rotation_degrees=45))
        label_height = label_width * math.sin(math.radians(45))
    axes.drawing.height = max(axes.drawing.height, axes.y.start + 22 + label_height)


def draw_x_grid(axes: Axes, format_tick: NumberFormatter = "{:g}".format) -> None:
    for tick in axes.x.ticks:
        axes.draw_vertical_line(tick, Color.GRID, dashed=False)
    axes.draw_x_labels(axes.x.ticks, format_tick)


def draw_estimates(axes: Axes, estimates: Sequence[Estimate], reference: float) -> None:
    """Draw a forest plot: a marker and an interval per row, and a dashed line at `reference`."""
    axes.draw_vertical_line(reference)
    for row, (value, (low, high), color, filled) in enumerate(estimates):
        if not math.isnan(low):
            axes.draw_line((low, row), (high, row), color)
        if not math.isnan(value):
            axes.draw_points(np.array([[value, row]]), 4.5, color)
            if not filled:
                axes.draw_points(np.array([[value, row]]), 3, Color.BACKGROUND)


def draw_bars(axes: Axes, values: Sequence[float], color: str = Color.PRIMARY) -> None:
    """Draw one horizontal bar per row, from 0 to its value."""
    axes.drawing.add(
        *(axes.create_rect((0, value), (row - 0.35, row + 0.35), color) for row, value in enumerate(values))
    )


def draw_value_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Write one label per row in a column to the right of `axes`."""
    axes.drawing.add(*(Text(axes.x.end + 46, axes.y(row) + 4, label, "end") for row, label in enumerate(labels)))


def append_legend(drawing: Drawing, entries: Sequence[tuple[str, Line | Rect]]) -> None:
    """Append rows of (label, handle) entries below the drawing. A handle is a 20 by 12 shape at the origin."""
    left = math.inf
    for label, handle in entries:
        entry_width = 40 + estimate_text_width(label)
        if left + entry_width > drawing.width:
            left, drawing.height = 4, drawing.height + 18
            drawing.width = max(drawing.width, entry_width)
        top = drawing.height - 16
        if isinstance(handle, Rect):
            drawing.add(handle._replace(x=left, y=top))
        else:
            drawing.add(handle._replace(x1=left, y1=top + 6, x2=left + 20, y2=top + 6))
        drawing.add(Text(left + 25, top + 10, label))
        left += entry_width


def create_swatch(color: str, opacity: float = 1) -> Rect:
    return Rect(0, 0, 20, 12, color, opacity)


def append_caption(drawing: Drawing, caption: str) -> None:
    """Append `caption` below the drawing, wrapped to its width."""
    lines: list[str] = []
    for word in caption.split():
        if lines and estimate_text_width(f"{lines[-1]} {word}", SMALL_FONT_SIZE) <= drawing.width - 8:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    for line in lines:
        drawing.width = max(drawing.width, estimate_text_width(line, SMALL_FONT_SIZE) + 8)
        drawing.height += _LINE_HEIGHT
        drawing.add(Text(4, drawing.height - 4, line, color=Color.MUTED, font_size=SMALL_FONT_SIZE))


def plot_heatmap(
    title: str,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    cells: Mapping[tuple[int, int], HeatmapCell],
    row_height: int = 26,
) -> Axes:
    """Plot `cells`, keyed by (row, column), in a new figure. The axes' x and y values are those indices."""
    texts = {(line, index > 0) for cell in cells.values() for index, line in enumerate(cell.lines)}
    widths = [estimate_text_width(line, SMALL_FONT_SIZE if is_small else FONT_SIZE) + 4 for line, is_small in texts]
    cell_width = round(max([_MIN_CELL_WIDTH, *widths]))
    # A rotated column label extends to the left, by at most 71% of its width.
    left = max(measure_label_margin(row_labels), round(0.71 * measure_label_margin(column_labels) - cell_width / 2))
    x = LinearScale([-0.5, len(column_labels) - 0.5], left, left + cell_width * len(column_labels))
    axes = create_row_axes(create_figure(title, x.end + 8, 0), x, 28, len(row_labels), row_height)
    axes.drawing.add(axes.create_rect(axes.x.ticks, axes.y.ticks, Color.PRIMARY, 0.04))
    draw_row_labels(axes, row_labels)
    draw_column_labels(axes, column_labels)
    for (row, column), cell in cells.items():
        box = Rect(axes.x(column - 0.5), axes.y(row - 0.5), cell_width - 1, row_height - 1, cell.color)
        axes.drawing.add(box._replace(opacity=MAX_CELL_OPACITY * cell.intensity))
        if cell.outlined:
            axes.drawing.add(box._replace(fill=None, stroke=Color.TEXT))
        for index, line in enumerate(cell.lines):
            baseline = axes.y(row) + 4 + _LINE_HEIGHT * (index - (len(cell.lines) - 1) / 2)
            font_size = SMALL_FONT_SIZE if index else FONT_SIZE
            axes.drawing.add(Text(axes.x(column), baseline, line, "middle", font_size=font_size))
    return axes


def plot_square_matrix(title: str, labels: Sequence[str], values: np.ndarray, intensities: np.ndarray) -> Drawing:
    """Plot integer `values` as a heat map, with zeros left blank. Both arrays have shape (n_labels, n_labels)."""
    cells = {
        (row, column): HeatmapCell([str(values[row, column])], float(intensities[row, column]))
        for row, column in np.argwhere(values).tolist()
    }
    return plot_heatmap(title, labels, labels, cells).drawing


def plot_estimates(
    title: str, estimates: Mapping[str, Estimate], format_value: NumberFormatter, chance_score: float
) -> Drawing:
    """Plot labeled scores with their intervals, and a reference line at `chance_score`."""
    labels, rows = list(estimates), list(estimates.values())
    left = measure_label_margin(labels)
    x = LinearScale(compute_estimate_ticks(rows, chance_score, 5), left, left + 220)
    axes = create_row_axes(Drawing(title, x.end + 52, 64 + ROW_HEIGHT * len(rows)), x, 22, len(rows))
    draw_x_grid(axes, make_tick_formatter(format_value))
    draw_row_labels(axes, labels)
    draw_estimates(axes, rows, chance_score)
    draw_value_labels(axes, [format_value(estimate.value) for estimate in rows])
    axes.drawing.add(Text(x(chance_score), 16, "chance", "middle", Color.MUTED))
    axes.drawing.add(Text(x.center, axes.y.start + 34, title, "middle"))
    return axes.drawing


def plot_fractions(title: str, fractions: Mapping[str, float]) -> Drawing:
    """Plot labeled fractions as bars, annotated in percent."""
    left, row_height = measure_label_margin(list(fractions)), 18
    drawing = create_figure(title, left + 200, 32 + row_height * len(fractions))
    axes = create_row_axes(drawing, LinearScale([0, 1], left, left + 148), 26, len(fractions), row_height)
    draw_row_labels(axes, list(fractions))
    draw_bars(axes, [1] * len(fractions), Color.GRID)
    draw_bars(axes, list(fractions.values()))
    draw_value_labels(axes, [f"{100 * fraction:.0f}" for fraction in fractions.values()])
    return drawing
