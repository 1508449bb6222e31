"""The plotting stack: its three backends, its generic charts and the timeline figure."""

import io
from xml.etree import ElementTree

import numpy as np
import pypdfium2
import pytest
from PIL import Image

import emovote
from emovote.report.plots.backends import render_pdf, render_png, render_svg, save_figure
from emovote.report.plots.charts import (
    Estimate,
    append_caption,
    append_legend,
    compute_ticks,
    create_swatch,
    plot_estimates,
    plot_heatmap,
    plot_square_matrix,
    truncate_labels,
)
from emovote.report.plots.drawing import Circle, Drawing, Line, Rect

SVG = "{http://www.w3.org/2000/svg}"
LABELS = ["$x^2$ <b>&", "гнев", "怒り", "irritation_that_is_barely_held_back"]


def plot_identity_matrix(labels=("a", "b")):
    return plot_square_matrix("title", labels, np.eye(len(labels), dtype=int), np.eye(len(labels)))


def test_a_figure_is_saved_as_the_same_bytes_every_time(tmp_path):
    for directory in ("first", "second"):
        save_figure(plot_identity_matrix(), tmp_path / directory / "pca-0.9")
    for name in ("pca-0.9.png", "pca-0.9.svg", "pca-0.9.pdf"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    assert b"/CreationDate (D:20000101000000" in (tmp_path / "first" / "pca-0.9.pdf").read_bytes()


def test_a_pdf_embeds_its_only_font_as_truetype():
    pdf = render_pdf(plot_identity_matrix())
    assert pdf.count(b"/BaseFont") == pdf.count(b"/FontFile2") == 1
    assert b"Type3" not in pdf


def test_a_png_has_each_shape_at_its_position_and_in_its_color():
    shapes = [Rect(0, 0, 10, 10, "#ff0000"), Rect(20, 0, 10, 10, "#000000", 0.5), Circle(5, 15, 3, "#0000ff")]
    shapes += [Line(20, 15, 30, 15, "#00ff00", 4), Rect(32, 2, 6, 16, None, stroke="#000000")]
    image = Image.open(io.BytesIO(render_png(Drawing("", 40, 20, shapes)))).convert("RGB")
    assert image.size == (80, 40)
    expected = {(5, 5): (255, 0, 0), (25, 5): (128, 128, 128), (5, 15): (0, 0, 255), (25, 15): (0, 255, 0)}
    expected |= {(15, 10): (255, 255, 255), (35, 10): (255, 255, 255), (32, 10): (0, 0, 0)}
    for (x, y), color in expected.items():
        assert image.getpixel((2 * x, 2 * y)) == pytest.approx(color, abs=1)


def test_svg_keeps_every_script_and_pdf_romanizes_those_without_glyphs():
    drawing = plot_identity_matrix(LABELS[:3])
    assert set(LABELS[:3]) <= set(ElementTree.fromstring(render_svg(drawing)).itertext())
    pdf_text = pypdfium2.PdfDocument(render_pdf(drawing))[0].get_textpage().get_text_range()
    assert [label for label in (*LABELS[:2], "Nuri") if label not in pdf_text] == []


@pytest.mark.parametrize(("rows", "columns"), [(["a"], LABELS[::-1]), (LABELS, ["a"])])
def test_labels_legends_and_captions_stay_within_the_figure(rows, columns):
    drawing = plot_heatmap("title", rows, columns, {}).drawing
    append_legend(drawing, [(label * 2, create_swatch("#ff0000")) for label in LABELS])
    append_caption(drawing, " ".join(LABELS * 5))
    text_page = pypdfium2.PdfDocument(render_pdf(drawing))[0].get_textpage()
    boxes = np.array([text_page.get_charbox(index) for index in range(text_page.count_chars())])
    assert boxes.min() >= 0
    assert (boxes[:, 2:].max(0) <= (drawing.width, drawing.height)).all()


def test_an_estimate_without_an_interval_has_only_a_marker():
    drawing = plot_estimates("title", {"a": Estimate(0.5, (np.nan, np.nan), "#ff0000")}, str, 0)
    assert [type(shape) for shape in drawing.shapes if "#ff0000" in shape] == [Circle]


def test_long_labels_stay_distinct():
    labels = truncate_labels([f"{'a' * 40}{middle}{'z' * 40}" for middle in "xy"])
    assert len(set(labels)) == 2
    assert max(map(len, labels)) < 32


@pytest.mark.parametrize(("low", "high"), [(0.14, 0.98), (-1, 1), (3, 3), (-0.003, 0.001), (0.7, 5.2), (0, 1e6)])
def test_ticks_cover_the_values(low, high):
    ticks = compute_ticks(low, high)
    assert ticks[0] <= low <= high <= ticks[-1]
    assert 2 <= len(ticks) <= 8


def test_timeline_bars_are_proportional_to_the_class_probabilities(model_file, table, tmp_path):
    model = emovote.load(model_file, jobs=1)
    audio = table.parent / "male1_anger_0.wav"
    (segment,) = emovote.predict(audio, model=model, timeline=True, plot=tmp_path / "timeline.svg")
    bars = [rect for rect in ElementTree.parse(tmp_path / "timeline.svg").iter(f"{SVG}rect") if rect.get("stroke")]
    heights = np.array([float(bar.get("height")) for bar in bars])
    assert heights / heights.sum() == pytest.approx(list(segment.probabilities.values()), abs=1e-3)
    assert [bar.get("fill") == "#d5420a" for bar in bars] == [label == "anger" for label in segment.probabilities]
