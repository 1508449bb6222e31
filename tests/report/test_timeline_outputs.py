"""What the timeline figure and the timeline page say about given predictions."""

import re
from xml.etree import ElementTree

import pytest

import emovote
from emovote.audio.segmentation.turns import SpeakerChannel
from emovote.inference.options import PredictionOptions
from emovote.inference.prediction import Prediction
from emovote.inference.timelines import Tier, Timeline
from emovote.report.timeline.figure import plot_timeline
from emovote.report.timeline.page import write_timeline_page

SVG = "{http://www.w3.org/2000/svg}"
ANGER_COLOR = "#d5420a"
PRIOR = "Prior: anger 10%, disgust 10%, fear 10%, happiness 10%, neutral 50%, sadness 10%."


@pytest.fixture(scope="module")
def columns():
    return emovote.load(jobs=1).make_columns([], PredictionOptions(prior="neutral=0.5"))


def create_tier(columns, name, starts, baseline):
    """Angry segments of 2 s. Only the first is doubtful."""
    segments = []
    for index, start in enumerate(starts):
        anger = 0.9 if index else 0.55
        probabilities = dict.fromkeys(columns.formatter.names, 0.0) | {"anger": anger, "neutral": 1 - anger}
        values = {"arousal": 0.5, "valence": -0.5}
        segments.append(Prediction("a", start, start + 2, "anger", probabilities, values=values, baseline=baseline))
    return Tier(name, SpeakerChannel(speaker=name), segments, [])


def write_outputs(directory, columns, timeline):
    """Return the figure's SVG, its text, and the page's HTML."""
    plot_timeline(directory / "a.svg", timeline, columns)
    write_timeline_page(directory / "a.html", [timeline], columns, "model")
    figure = ElementTree.parse(directory / "a.svg")
    text = " ".join(element.text or "" for element in figure.iter(f"{SVG}text"))
    return figure, text, (directory / "a.html").read_text("utf-8")


def test_outputs_name_the_prior_and_each_speakers_baseline(columns, tmp_path):
    tiers = [create_tier(columns, "Ann", [0, 5], "recording"), create_tier(columns, "Bob", [10], "none")]
    figure, text, html = write_outputs(tmp_path, columns, Timeline("a", 20, tiers))
    assert f"{PRIOR} Baseline of Ann: estimated from the recording. Baseline of Bob: none (too little speech)." in text
    assert PRIOR in html
    assert re.findall("Speaker baseline: (.*?)<", html) == ["estimated from the recording", "none (too little speech)"]
    assert text.count("100%") == 2 * len(columns.formatter.names)
    assert "arousal +0.50, valence -0.50" in html
    assert not list(figure.iter(f"{SVG}polyline"))


def test_a_doubtful_label_is_pale_and_has_a_question_mark(columns, tmp_path):
    figure, _, html = write_outputs(tmp_path, columns, Timeline("a", 20, [create_tier(columns, "", [0, 5], "none")]))
    page_bars = ElementTree.fromstring(re.search("<svg.*?</svg>", html, re.DOTALL)[0])
    for root in (figure, page_bars):
        doubtful, confident = (bar for bar in root.iter(f"{SVG}rect") if bar.get("fill") == ANGER_COLOR)
        assert float(doubtful.get("fill-opacity")) < 0.5
        assert confident.get("fill-opacity") is None
    assert "anger? (anger 55%" in html
    assert "anger (anger 90%" in html
    _, _, html = write_outputs(tmp_path, columns, Timeline("a", 20, [create_tier(columns, "", [0], "none")]))
    assert "</time> anger? 55%" in html


def test_a_long_recording_has_trend_lines_that_break_where_nobody_speaks(columns, tmp_path):
    tier = create_tier(columns, "", [*range(0, 100, 5), *range(500, 600, 5)], "recording")
    figure, text, html = write_outputs(tmp_path, columns, Timeline("a", 600, [tier]))
    curves = [line.get("points").split() for line in figure.iter(f"{SVG}polyline")]
    assert len(curves) == 2 * (len(columns.formatter.names) + 2)
    half_label = next(element for element in figure.iter(f"{SVG}text") if element.text == "0.5")
    arousal_heights = [float(point.split(",")[1]) for point in curves[-4]]
    assert arousal_heights == pytest.approx([float(half_label.get("y")) - 4] * len(arousal_heights), abs=0.1)
    assert "moving average over 1:00" in text
    assert html.count("<polyline") == 4
