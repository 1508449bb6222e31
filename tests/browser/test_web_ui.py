"""The web UI, tested in Chromium against a real server."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import RATE, read_csv, write_table, write_wav
from support.server import run_server

import emovote
from emovote.audio.decoding import load_audio
from emovote.server.service import Limits

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture(scope="module")
def two_sentences(table, tmp_path_factory):
    angry, sad = (load_audio(table.parent / f"male1_{label}_0.wav") for label in ("anger", "sadness"))
    gap = np.zeros(RATE, np.float32)
    return write_wav(tmp_path_factory.mktemp("spoken") / "two.wav", np.concatenate([gap, angry, gap, sad, gap]))


@pytest.fixture(scope="module")
def browser(two_sentences):
    """Chromium, with `two_sentences` as its fake microphone input."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    microphone_flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={two_sentences}%noloop",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=microphone_flags)


@contextmanager
def open_page(browser, server, **options):
    """Yield a page, and assert that it had no script error, CSP violation or cross-origin request."""
    errors, page = [], browser.new_page(**options)
    page.on("pageerror", errors.append)
    page.on("dialog", errors.append)
    page.on("console", lambda message: "Failed to load resource" in message.text or errors.append(message.text))
    page.on(
        "request",
        lambda request: request.url.removeprefix("blob:").startswith(server.url) or errors.append(request.url),
    )
    page.goto(server.page_url)
    expect(page.locator("#about")).to_contain_text("voter")
    try:
        yield page
    finally:
        page.context.close()
    assert errors == []


def get_segment_labels(page):
    return page.locator(".segment").all_text_contents()


def wait_for_played_range(page):
    page.locator("#recordings audio[src]").evaluate(
        "audio => audio.paused || new Promise(stopped => audio.addEventListener('pause', stopped))"
    )
    return page.locator("#recordings audio[src]").evaluate("audio => [audio.played.start(0), audio.currentTime]")


def test_dropped_file_shows_its_segments_and_plays_the_clicked_one(browser, model, two_sentences):
    first, second = model.predict(two_sentences, timeline=True)
    with run_server(model) as server, open_page(browser, server) as page:
        expect(page.get_by_text("not what anyone feels")).to_be_visible()
        dropped = page.evaluate_handle(
            """([name, bytes]) => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([new Uint8Array(bytes)], name));
                transfer.items.add(new File(["no sound"], "notes.wav"));
                return transfer;
            }""",
            [f"{MARKUP}.wav", list(two_sentences.read_bytes())],
        )
        page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
        expect(page.get_by_role("article", name="notes.wav")).to_contain_text("not audio in a known format")
        expect(page.get_by_role("heading", name=f"{MARKUP}.wav")).to_be_visible()
        assert get_segment_labels(page) == [first.label, second.label] == ["anger", "sadness"]
        page.locator(".segment").nth(1).click()
        assert wait_for_played_range(page) == pytest.approx([second.start, second.end], abs=0.4)
        assert page.locator(".votes tr").all_text_contents() == [voter + vote for voter, vote in second.votes.items()]
        displayed = re.fullmatch(r"sadness>?(\d+)%", page.text_content(".decision .first"))
        assert int(displayed[1]) == pytest.approx(100 * second.confidence, abs=1)


def test_the_built_in_model_shows_its_settings_its_values_and_doubt(browser, rows, tmp_path):
    model = emovote.load(jobs=1)
    sentences = [np.pad(load_audio(row["file"]), RATE // 2) for row in rows[:16:2]]
    recording = write_wav(tmp_path / "talk.wav", np.concatenate(sentences))
    segments = model.predict(recording, timeline=True)
    with run_server(model) as server, open_page(browser, server) as page:
        page.set_input_files("#files", recording)
        expect(page.locator(".notes")).to_contain_text(f"Prior: {model.resolve_prior()}.")
        expect(page.locator(".notes")).to_contain_text("Speaker baseline: estimated from the recording.")
        assert get_segment_labels(page) == [row.label + "?" * row.is_doubtful for row in segments]
        assert page.locator(".segment.doubtful").count() == sum(row.is_doubtful for row in segments)
        displayed = dict(text.split() for text in page.locator(".extra-values span").all_text_contents())
        assert {name: float(text) for name, text in displayed.items()} == pytest.approx(segments[0].values, abs=0.006)


def test_overlapping_channels_of_a_stereo_call_get_separate_lanes(browser, model, table, tmp_path):
    left, right = (load_audio(table.parent / name) for name in ("male1_anger_0.wav", "female1_sadness_0.wav"))
    samples = np.zeros((8 * RATE, 2), np.float32)
    for channel, sentence, start_seconds in [(0, left, 0.5), (1, right, 1.25), (1, right, 3.5), (0, left, 6)]:
        start = int(start_seconds * RATE)
        samples[start : start + len(sentence), channel] = sentence[: len(samples) - start]
    with run_server(model) as server, open_page(browser, server) as page:
        page.set_input_files("#files", write_wav(tmp_path / "call.wav", samples))
        expect(page.locator("#recordings .label-fractions")).to_contain_text(re.compile("Channel 1:.*Channel 2:"))
        first, second = (page.locator(".segment").nth(index).bounding_box() for index in (0, 1))
        assert second["x"] < first["x"] + first["width"]
        assert second["y"] == pytest.approx(first["y"] + first["height"], abs=1)
        page.locator(".segment").nth(1).click()
        expect(page.locator("#recordings .decision h4")).to_contain_text("Prediction for channel 2")


def test_microphone_streams_predictions_and_can_be_played_back(browser, model):
    with run_server(model) as server, open_page(browser, server) as page:
        page.get_by_role("button", name="Use the microphone").press("Enter")
        expect(page.locator(".segment").nth(1)).to_be_visible()
        page.keyboard.press("Enter")
        expect(page.get_by_text("Speech time by label:")).to_be_visible()
        assert get_segment_labels(page)[0] == "anger"
        page.locator("#recordings .rows button").first.press("Enter")
        displayed = [float(seconds) for seconds in re.findall(r"0:([\d.]+)", page.inner_text(".decision h4"))]
        assert wait_for_played_range(page) == pytest.approx(displayed, abs=0.4)
        expect(page.locator("#recordings .error-message")).to_be_empty()


def test_regression_model_shows_intervals_and_accepts_ratings(browser, ratings_model_file, speech, tmp_path):
    model = emovote.load(ratings_model_file, jobs=1)
    (prediction,) = model.predict(speech, timeline=True)
    table = write_table(tmp_path / "t.csv", [{"file": speech, "Arousal": "4"}])
    with run_server(model, table) as server, open_page(browser, server) as page:
        expect(page.locator("#panel-prediction")).to_contain_text("90% interval")
        expect(page.locator("#panel-metadata")).to_have_text("Corpus: arousal 4")
        page.keyboard.type("-2.5\n")
        expect(page.locator("#saved")).to_contain_text("Saved: arousal -2.5")
        page.set_input_files("#files", speech)
        displayed = " ".join(page.locator("#recordings .decision tbody tr").first.inner_text().split())
    values = [float(value) for value in re.findall(r"-?[\d.]+", displayed)]
    assert values == pytest.approx([prediction.values["arousal"], *prediction.intervals["arousal"]], rel=0.01)


def read_saved_labels(table):
    return [row["label"] for row in read_csv(table.with_suffix(".corrections.csv"))]


def test_keyboard_annotation_and_adaptation_on_a_narrow_dark_screen(browser, model, rows, tmp_path):
    table_rows = [row | {"emotion": ""} for row in rows if row["emotion"] in ("anger", "sadness")][::4]
    table_rows[0] |= {"file": shutil.copy(table_rows[0]["file"], tmp_path / f"{MARKUP}.wav"), "speaker": MARKUP * 3}
    table = write_table(tmp_path / "t.csv", table_rows)
    mobile_options = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    with run_server(model, table) as server, open_page(browser, server, **mobile_options) as page:
        page.get_by_label("Order").select_option("corpus")
        page.get_by_role("searchbox").press("Enter")
        expect(page.locator("#panel-name")).to_contain_text(MARKUP)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 27)"
        expect(page.get_by_role("button", name="Play")).to_be_enabled()
        page.keyboard.press("Space")
        expect(page.locator("#panel audio")).to_have_js_property("ended", True)

        page.keyboard.type("1433uu14141")  # typed ahead of the server, with two mistakes undone
        page.get_by_label("Other label").press_sequentially(f"={MARKUP}\n")
        expect(page.locator("#panel-empty")).to_be_visible()
        assert read_saved_labels(table) == [*["anger", "sadness"] * 3, "anger", f"'={MARKUP}"]

        page.reload()
        expect(page.locator("#annotation-progress")).to_contain_text("8 of 8 recordings reviewed")
        page.get_by_role("button", name="Adapt the model").press("Enter")
        expect(page.locator("#adapt-report")).to_contain_text(f"excluded: ={MARKUP}", timeout=120_000)
        expect(page.locator("#adapt-report")).to_contain_text("too little data to tell")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the model").press("Enter")
        assert emovote.load(download.value.path()).classes == model.classes
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.locator("main img").count() == 0


def test_pagination_skips_no_row_and_undo_returns_to_the_previous_page(browser, model, ann_run, tmp_path):
    names = [Path(utterance.file).name for utterance in ann_run.test_utterances]
    with run_server(model, ann_run.path, corrections=tmp_path / "c.csv") as server, open_page(browser, server) as page:
        page.get_by_label("Order").select_option("corpus")
        expect(page.locator("#queue-rows .row-name")).to_have_text(names[:50])
        page.keyboard.press("1")
        page.get_by_role("button", name=re.compile(f"^{names[49]}")).click()
        page.keyboard.press("2")
        expect(page.locator("#queue-rows .row-name")).to_have_text(names[50:])
        page.keyboard.press("Control+z")
        expect(page.locator("#panel-name")).to_have_text(names[49])
        page.keyboard.press("ArrowRight")
        expect(page.locator("#panel-name")).to_have_text(names[50])
    assert [(Path(row["file"]).name, row["label"]) for row in read_csv(tmp_path / "c.csv")] == [(names[0], "anger")]


def test_the_default_order_is_random_and_show_all_stops_at_the_end(browser, model, rows, tmp_path):
    table = write_table(tmp_path / "t.csv", rows[:16:4])
    with run_server(model, table) as server, open_page(browser, server) as page:
        expect(page.get_by_label("Order")).to_have_value("random")
        page.get_by_label("Show").select_option("all")
        page.get_by_role("searchbox").press("Enter")
        expect(page.locator("#panel")).to_be_focused()
        page.keyboard.type("111122")
        expect(page.locator("#panel-empty")).to_be_visible()
        page.keyboard.press("ArrowLeft")
        page.keyboard.press("4")
        expect(page.locator("#saved")).to_contain_text("Saved: sadness")
    assert read_saved_labels(table) == ["anger", "anger", "anger", "sadness"]
    assert {row["picked_by"] for row in read_csv(table.with_suffix(".corrections.csv"))} == {"random"}


def test_undo_never_erases_the_label_of_another_person(browser, model, rows, tmp_path):
    table = write_table(tmp_path / "t.csv", rows[:1])

    def press_key_and_wait(page, key, selector, text):
        page.keyboard.press(key)
        expect(page.locator(selector)).to_contain_text(text)

    with run_server(model, table) as server, open_page(browser, server) as first, open_page(browser, server) as second:
        for page in (first, second):
            expect(page.locator("#panel-prediction")).to_contain_text("%")
        second.route("**/v1/desk/recordings?*", lambda route: route.abort())  # its list stays out of date
        press_key_and_wait(first, "1", "#saved", "Saved: anger")
        press_key_and_wait(second, "2", "#saved", "Saved: happiness")
        press_key_and_wait(second, "u", "#saved", "Undone")
        assert read_saved_labels(table) == ["anger"]
        press_key_and_wait(second, "4", "#saved", "Saved: sadness")
        press_key_and_wait(first, "u", "#error-message", "changed by someone else")
        assert read_saved_labels(table) == ["sadness"]


def test_the_printed_link_works_when_clicked_on_another_site(browser, model, rows, tmp_path):
    """`localhost` and 127.0.0.1 are different sites. The browser's mock supplies the page with the link."""
    with run_server(model, write_table(tmp_path / "t.csv", rows[:1])) as server, browser.new_context() as context:
        page, link_page_url = context.new_page(), server.url.replace("127.0.0.1", "localhost") + "/mail"
        link = f'<a href="{server.page_url}">Review</a>'
        page.route(link_page_url, lambda route: route.fulfill(content_type="text/html", body=link))
        page.goto(link_page_url)
        page.get_by_role("link").click()
        expect(page.locator("#annotation-progress")).to_contain_text("0 of 1 recording reviewed", timeout=20_000)


def test_oversized_file_error_shows_its_size_and_the_limit(browser, model):
    with run_server(model, limits=Limits(upload_bytes=2**20)) as server, open_page(browser, server) as page:
        page.set_input_files("#files", {"name": "a.wav", "mimeType": "audio/wav", "buffer": bytes(2**20 + 1)})
        expect(page.get_by_role("article")).to_contain_text("1,048,577 bytes, and the limit is 1,048,576")


def test_a_correction_that_is_not_saved_is_not_confirmed(browser, model, rows, tmp_path):
    table = write_table(tmp_path / "t.csv", rows[:3])
    with run_server(model, table) as server, open_page(browser, server) as page:
        expect(page.locator("#panel-body")).to_be_visible()
        page.keyboard.press("2")
        expect(page.locator("#saved")).to_contain_text("Saved: happiness")
        current = page.inner_text("#panel-name")
        (tmp_path / ".t.corrections.csv.lock").unlink(missing_ok=True)
        (tmp_path / ".t.corrections.csv.lock").mkdir()
        page.keyboard.press("1")
        expect(page.locator("#error-message")).to_contain_text("Not saved")
        assert (page.inner_text("#panel-name"), page.inner_text("#saved")) == (current, "")
    assert read_saved_labels(table) == ["happiness"]
