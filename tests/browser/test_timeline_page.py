"""The timeline page, in a real browser."""

import shutil

import numpy as np
import pytest
from support import RATE, write_wav

import emovote
from emovote.audio import load_audio

SPEAKERS = ['<img src=x onerror="document.title=1">', "{{ 7 * 7 }}" + "Ä" * 80]
FILE_NAME = "a&b <i>" + "long" * 20 + ".wav"
DURATION_SECONDS = 1200


@pytest.fixture(scope="module")
def page(model_file, table, tmp_path_factory):
    """A long call with one angry sentence in it, and an empty file."""
    sync_api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    directory = tmp_path_factory.mktemp("page")
    samples, turns = np.zeros(DURATION_SECONDS * RATE, np.float32), []
    for start, name, speaker in ((5, "neutral_0", 0), (900, "anger_0", 1), (903, "neutral_1", 1)):
        sentence = load_audio(table.parent / f"male1_{name}.wav")
        samples[start * RATE :][: len(sentence)] = sentence
        turns.append({"file": FILE_NAME, "start": start, "end": start + 2.5, "speaker": SPEAKERS[speaker]})
    write_wav(directory / FILE_NAME, samples)
    (directory / "empty.wav").touch()
    emovote.predict(directory, model=emovote.load(model_file, jobs=1), turns=turns, report=directory / "calls.html")
    (directory / FILE_NAME).unlink()
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.events = []
        page.on("request", lambda request: page.events.append(request.url))
        page.on("console", lambda message: page.events.append(message.text))
        page.goto((directory / "calls.html").as_uri())
        yield page
        browser.close()


def compute_luminance(color):
    channels = np.array(color[color.index("(") + 1 : -1].split(",")[:3], float) / 255
    return np.where(channels < 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ (
        0.2126,
        0.7152,
        0.0722,
    )


def test_the_page_is_self_contained_and_escapes_names(page):
    assert page.events == [page.url]
    assert page.locator("img, script, h2 i").count() == 0
    assert page.locator("h3").all_inner_texts() == SPEAKERS
    assert page.locator("#overview a").all_inner_texts() == [FILE_NAME, "empty.wav"]
    assert "the file is empty" in page.locator("#recording-2").inner_text()


def test_on_a_phone_a_short_segment_is_visible_at_its_time(page):
    for summary in page.locator("summary").all():
        summary.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    strip = page.locator(".strip").nth(1)
    strip_box, bar = strip.bounding_box(), strip.locator("rect").last
    assert " anger (" in bar.text_content()
    assert (bar.bounding_box()["x"] - strip_box["x"]) / strip_box["width"] == pytest.approx(
        900 / DURATION_SECONDS, abs=0.01
    )
    assert bar.bounding_box()["width"] >= 1
    assert page.locator(".moments time").inner_text().startswith("15:00.")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast_in_both_color_schemes(page, scheme):
    page.emulate_media(color_scheme=scheme)
    background = compute_luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (background < 0.1) == (scheme == "dark")
    text_colors = page.evaluate(
        "[...document.querySelectorAll('body *:not(svg *)')].map(e => getComputedStyle(e).color)"
    )
    for foreground in map(compute_luminance, set(text_colors)):
        assert (max(foreground, background) + 0.05) / (min(foreground, background) + 0.05) > 4.5
