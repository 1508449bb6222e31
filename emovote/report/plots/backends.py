"""The SVG, PDF and PNG backends. Each renders a given drawing to the same bytes every time.

ReportLab and PDFium are imported on first use, because `predict` imports this module for `FIGURE_SUFFIXES`.
"""

import io
import threading
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from emovote.report.escaping import escape_control_characters, romanize_for_pdf
from emovote.report.plots.drawing import FONT_SIZE, Circle, Color, Drawing, Line, Polyline, Rect, Shape, Text

if TYPE_CHECKING:
    from reportlab.pdfgen.canvas import Canvas

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_PNG_PIXELS_PER_POINT = 2
_PDF_FONT_SCALE = 0.9  # DejaVu Sans is wider than Helvetica
_ANCHOR_OFFSETS = {"start": 0, "middle": 0.5, "end": 1}  # as a fraction of the text's width
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even across documents


def save_figure(drawing: Drawing, stem: Path, suffixes: Sequence[str] = FIGURE_SUFFIXES) -> None:
    """Write one file per suffix, at the path `stem` with that suffix appended."""
    renderers = {".png": render_png, ".svg": lambda drawing: render_svg(drawing).encode(), ".pdf": render_pdf}
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix in suffixes:
        stem.with_name(stem.name + suffix).write_bytes(renderers[suffix.lower()](drawing))


def render_svg(drawing: Drawing, *, fluid: bool = False) -> str:
    """Return an `<svg>` element. With `fluid=True` it is transparent and scales to any aspect ratio."""
    width, height = round(drawing.width), round(drawing.height)
    size = 'preserveAspectRatio="none"' if fluid else f'width="{width}" height="{height}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="{FONT_SIZE}"'
    background = [] if fluid else [Rect(0, 0, width, height, Color.BACKGROUND)]
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" role="img" {font}>',
        f"<title>{_escape_xml(drawing.title)}</title>",
        *map(_format_svg_element, [*background, *drawing.shapes]),
        "</svg>",
    ]
    return "\n".join(lines)


def render_pdf(drawing: Drawing) -> bytes:
    """Return a one-page PDF of the drawing's size. Its font is embedded as TrueType, as publishers require."""
    from reportlab.pdfgen.canvas import Canvas

    buffer = io.BytesIO()
    size = drawing.width, drawing.height
    # Compression would add 20% to the rendering time and save only a few kB.
    canvas = Canvas(buffer, size, invariant=True, pageCompression=False, initialFontName=_register_font())
    canvas.setTitle(escape_control_characters(drawing.title))
    canvas.transform(1, 0, 0, -1, 0, drawing.height)  # PDF's origin is at the bottom left
    for shape in drawing.shapes:
        canvas.saveState()
        _draw_pdf_shape(canvas, shape)
        canvas.restoreState()
    canvas.save()
    return buffer.getvalue()


def render_png(drawing: Drawing) -> bytes:
    """Rasterize the drawing's PDF."""
    import pypdfium2

    buffer = io.BytesIO()
    with (
        _PDFIUM_LOCK,
        closing(pypdfium2.PdfDocument(render_pdf(drawing))) as document,
        closing(document[0].render(scale=_PNG_PIXELS_PER_POINT)) as bitmap,
    ):
        bitmap.to_pil().save(buffer, "PNG", dpi=(72 * _PNG_PIXELS_PER_POINT,) * 2)
    return buffer.getvalue()


def _format_svg_element(shape: Shape) -> str:
    match shape:
        case Line(x1, y1, x2, y2, color, width, dashed):
            dashes = ' stroke-dasharray="3"' if dashed else ""
            return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{color}" stroke-width="{width}"{dashes}/>'
        case Polyline(points, color, width):
            coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
            paint = f'fill="none" stroke="{color}" stroke-width="{width}" stroke-linejoin="round"'
            return f'<polyline points="{coordinates}" {paint}/>'
        case Rect(x, y, width, height, fill, opacity, stroke, tooltip):
            geometry = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}"'
            paint = _format_paint("fill", fill or "none", opacity) + _format_paint("stroke", stroke, opacity)
            closing_tag = f"><title>{_escape_xml(tooltip)}</title></rect>" if tooltip else "/>"
            return f"<rect {geometry}{paint}{closing_tag}"
        case Circle(x, y, radius, color, opacity):
            return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}"{_format_paint("fill", color, opacity)}/>'
        case Text(x, y, content, anchor, color, rotation_degrees, font_size):
            attributes = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{color}"'
            attributes += f' transform="rotate({-rotation_degrees} {x:.1f} {y:.1f})"' if rotation_degrees else ""
            attributes += f' font-size="{font_size}"' if font_size != FONT_SIZE else ""
            return f"<text {attributes}>{_escape_xml(content)}</text>"


def _format_paint(attribute: str, color: str | None, opacity: float) -> str:
    if color is None:
        return ""
    return f' {attribute}="{color}"' + (f' {attribute}-opacity="{opacity:.2f}"' if opacity < 1 else "")


def _escape_xml(text: str) -> str:
    return escape(escape_control_characters(text))


def _draw_pdf_shape(canvas: "Canvas", shape: Shape) -> None:
    match shape:
        case Line(x1, y1, x2, y2, color, width, dashed):
            canvas.setStrokeColorRGB(*_parse_hex_color(color))
            canvas.setLineWidth(width)
            canvas.setDash([3, 3] if dashed else [])
            canvas.line(x1, y1, x2, y2)
        case Polyline(points, color, width):
            canvas.setStrokeColorRGB(*_parse_hex_color(color))
            canvas.setLineWidth(width)
            canvas.setLineJoin(1)
            path = canvas.beginPath()
            path.moveTo(*points[0])
            for point in points[1:]:
                path.lineTo(*point)
            canvas.drawPath(path)
        case Rect(x, y, width, height, fill, opacity, stroke, _):
            if fill:
                canvas.setFillColorRGB(*_parse_hex_color(fill), alpha=round(opacity, 2))
            if stroke:
                canvas.setStrokeColorRGB(*_parse_hex_color(stroke), alpha=round(opacity, 2))
            canvas.rect(x, y, width, height, stroke=bool(stroke), fill=bool(fill))
        case Circle(x, y, radius, color, opacity):
            # A very short line with round caps is a disc, at a tenth of the cost of four Bézier curves.
            # Its length must not be zero, which PDFium draws as an oval.
            canvas.setStrokeColorRGB(*_parse_hex_color(color), alpha=opacity)
            canvas.addLiteral(f"1 J {2 * radius:.1f} w {x:.2f} {y:.1f} m {x + 0.02:.2f} {y:.1f} l S")
        case Text(x, y, content, anchor, color, rotation_degrees, font_size):
            content = romanize_for_pdf(content)
            canvas.translate(x, y)
            canvas.rotate(-rotation_degrees)
            canvas.scale(1, -1)
            canvas.setFont(_register_font(), _PDF_FONT_SCALE * font_size)
            canvas.setFillColorRGB(*_parse_hex_color(color))
            canvas.drawString(-canvas.stringWidth(content) * _ANCHOR_OFFSETS[anchor], 0, content)


@cache
def _register_font() -> str:
    """Register the bundled font with ReportLab, and return its name."""
    from reportlab.pdfbase.pdfmetrics import registerFont
    from reportlab.pdfbase.ttfonts import TTFont

    name, path = "emovote-sans", files("emovote.report") / "fonts" / "DejaVuSans.ttf"
    registerFont(TTFont(name, str(path), asciiReadable=False))  # otherwise every PDF embeds all ASCII glyphs
    return name


@cache
def _parse_hex_color(color: str) -> tuple[float, ...]:
    return tuple(byte / 255 for byte in bytes.fromhex(color.removeprefix("#")))
