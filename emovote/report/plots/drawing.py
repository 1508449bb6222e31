"""A backend-independent vector drawing: a list of lines, rectangles, circles and texts.

Every evaluation run writes about ten figures. With matplotlib they took 3 s of CPU time, as long as a cached run.
Coordinates are in points, with the origin at the top left.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from emovote.report.escaping import escape_control_characters, romanize_for_pdf

FONT_SIZE = 12
SMALL_FONT_SIZE = 10


class Color(StrEnum):
    """The light theme. The HTML report maps each value to a CSS variable, which its dark theme overrides."""

    BACKGROUND = "#ffffff"
    TEXT = "#1c2430"
    MUTED = "#56606c"
    GRID = "#e3e6ea"
    PRIMARY = "#0b5cad"
    SECONDARY = "#4a8fd1"
    HIGHLIGHT = "#b84f07"


class Line(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float
    color: str = Color.GRID
    width: float = 1
    dashed: bool = False


class Polyline(NamedTuple):
    """Straight lines through `points`, which are (x, y) pairs."""

    points: Sequence[tuple[float, float]]
    color: str = Color.TEXT
    width: float = 2


class Rect(NamedTuple):
    """A rectangle. `opacity` applies to `fill` and `stroke`. Only SVG output shows the `tooltip`."""

    x: float
    y: float
    width: float
    height: float
    fill: str | None
    opacity: float = 1
    stroke: str | None = None
    tooltip: str = ""


class Circle(NamedTuple):
    x: float
    y: float
    radius: float
    color: str = Color.PRIMARY
    opacity: float = 1


class Text(NamedTuple):
    """One line of text with its baseline at `y`, rotated counterclockwise about its anchor."""

    x: float
    y: float
    content: str
    anchor: Literal["start", "middle", "end"] = "start"
    color: str = Color.TEXT
    rotation_degrees: float = 0
    font_size: float = FONT_SIZE


Shape = Line | Polyline | Rect | Circle | Text


@dataclass
class Drawing:
    """Shapes in painting order. `title` is the document's metadata, and is not painted."""

    title: str
    width: float
    height: float
    shapes: list[Shape] = field(default_factory=list)

    def add(self, *shapes: Shape) -> None:
        self.shapes += shapes


def estimate_text_width(text: str, font_size: float = FONT_SIZE) -> float:
    """Return a width that fits `text` both in SVG, where the viewer selects the font, and in PDF."""
    spellings = {escape_control_characters(text), romanize_for_pdf(text)}
    return font_size * max(sum(map(_estimate_width_in_em, spelling)) for spelling in spellings)


def _estimate_width_in_em(character: str) -> float:
    if character in "mwMW@%…жмфшщыю" or unicodedata.east_asian_width(character) == "W":
        return 1.0
    if character in " .,:;'()-ijlt":
        return 0.34
    return 0.74 if character.isupper() else 0.58
