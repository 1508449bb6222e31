"""report.html in a real browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn.metrics import recall_score
from support import SMALL_OVERRIDES, read_csv, simulate_regression_run, simulate_run, write_table
from support.report import (
    FUSIONS,
    INJECTION_LABELS,
    simulate_repeated_run,
    with_classes,
    with_recipe,
    with_windows,
    write_run_to,
)

import emovote
from emovote.cli.commands import app
from emovote.corpus.records import DataIssue

PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 800}
LONG_LABELS = [f"{name}_{'irritation_that_is_barely_held_back_' * 3}{name}" for name in "abcd"]

# Returns the rendered font size of each visible text, and its contrast ratio with the nearest opaque background.
MEASURE_TEXTS_SCRIPT = """() => {
  const context = document.createElement("canvas").getContext("2d", {willReadFrequently: true}), cache = {};
  const parseColor = (color) => cache[color] ??= (context.clearRect(0, 0, 1, 1), context.fillStyle = color,
    context.fillRect(0, 0, 1, 1), [...context.getImageData(0, 0, 1, 1).data]);
  const getLuminance = (color) => parseColor(color).slice(0, 3).reduce(
    (sum, value, index) => sum + [0.2126, 0.7152, 0.0722][index] * (value / 255) ** 2.2, 0.05);
  const findBackground = (element) => parseColor(getComputedStyle(element).backgroundColor)[3] === 255
    ? getComputedStyle(element).backgroundColor : findBackground(element.parentElement);
  return [...document.querySelectorAll("h1, p, dd, dt, a, th, td, label, text")]
    .filter((element) => element.checkVisibility() && element.textContent).map((element) => {
      const style = getComputedStyle(element), zoom = element.getScreenCTM?.() ?? {a: 1, b: 0};
      const color = element.tagName === "text" ? style.fill : style.color;
      const luminances = [color, findBackground(element)].map(getLuminance);
      const contrast = Math.max(...luminances) / Math.min(...luminances);
      return [parseFloat(style.fontSize) * Math.hypot(zoom.a, zoom.b), contrast];
    });
}"""
FIND_CLIPPED_TEXTS_SCRIPT = """() => [...document.querySelectorAll("svg text")].filter((text) => {
  const inner = text.getBoundingClientRect(), outer = text.closest("svg").getBoundingClientRect();
  return inner.left < outer.left - 1 || inner.right > outer.right + 1 || inner.bottom > outer.bottom + 1;
}).map((text) => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def open_report(tab):
    """Open a directory's report, which must raise no error and request nothing but itself and audio files."""
    events = []

    def record_request(request):
        if not request.url.startswith("file:") or request.resource_type not in ("document", "media"):
            events.append(request.url)

    def record_console_message(message):
        if "ERR_FILE_NOT_FOUND" not in message.text:
            events.append(message.text)

    def load_report(directory, size=DESKTOP, color_scheme="light"):
        tab.set_viewport_size(size)
        tab.emulate_media(color_scheme=color_scheme)
        tab.goto((directory / "report.html").as_uri())
        return tab

    handlers = {
        "console": record_console_message,
        "request": record_request,
        "pageerror": lambda error: events.append(error),
    }
    for event, handler in handlers.items():
        tab.on(event, handler)
    yield load_report
    for event, handler in handlers.items():
        tab.remove_listener(event, handler)
    assert events == []


@pytest.fixture(scope="module")
def fusions_run(tmp_path_factory):
    run = with_recipe(simulate_run([0.6, 1, 0.3, 0.8, 1, 0.7]), FUSIONS)
    return write_run_to(run, tmp_path_factory.mktemp("fusions"))


def simulate_one_recognizer():
    return with_recipe(with_windows(simulate_run([1])), {"alone": {}})


def simulate_twenty_recognizers():
    return with_recipe(
        simulate_run(np.linspace(0.2, 1, 20), utterances_per_speaker=8), {"ann": {}, "svm": {"voters": ["r0"]}}
    )


def simulate_long_labels_and_excluded_files():
    excluded = [DataIssue(f"/{'subdir/' * 20}{index}.wav", "unreadable", "it is not audio") for index in range(300)]
    run = replace(with_classes(simulate_run([1, 1]), LONG_LABELS), left_out=excluded, corpus="x" * 60)
    return with_recipe(run, {"vote": {}})


def simulate_repeats_corpora_and_feature_selection():
    run = simulate_repeated_run([1, 1], 2)
    run.utterances[:] = [
        replace(utterance, corpus=f"corpus {utterance.speaker < 's5'}") for utterance in run.utterances
    ]
    for index, fold in enumerate([*run.folds, *run.later_folds[0]]):
        fold.kept["r0"] = ["pitch_mean", f"formant_{index % 4}"]
    return with_recipe(run, {"vote": {}}, keep_features=2)


def simulate_regression():
    return with_recipe(simulate_regression_run([0.5, 1], utterances_per_speaker=10), {"vote": {}})


@pytest.mark.parametrize(
    ("make_run", "expected_phrases"),
    [
        (simulate_one_recognizer, ["It is the only recognizer", "r0: segment voting"]),
        (simulate_twenty_recognizers, ["Did ANN or SVM fusion win?", "r19"]),
        (simulate_long_labels_and_excluded_files, [LONG_LABELS[0], "the first 200 of 300"]),
        (simulate_repeats_corpora_and_feature_selection, ["means of 2 seeds", "By corpus", "1 of them by every fold"]),
        (simulate_regression, ["Pearson's r", "It is the mean over r0 and r1"]),
    ],
)
def test_the_page_is_legible_on_a_phone_in_dark_mode_and_on_a_desktop(
    open_report, make_run, expected_phrases, tmp_path
):
    write_run_to(make_run(), tmp_path)
    for size, color_scheme in ((PHONE, "dark"), (DESKTOP, "light")):
        page = open_report(tmp_path, size, color_scheme)
        assert [phrase for phrase in expected_phrases if phrase not in page.inner_text("body")] == []
        findings_box = page.locator("#findings").bounding_box()
        assert findings_box["y"] + findings_box["height"] < size["height"]
        page.evaluate("document.querySelectorAll('details').forEach((details) => details.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert page.evaluate(FIND_CLIPPED_TEXTS_SCRIPT) == []
        min_font_size, min_contrast = np.min(page.evaluate(MEASURE_TEXTS_SCRIPT), axis=0)
        assert min_font_size >= 9
        assert min_contrast >= 4.4
        assert ("255, 255, 255" in page.evaluate("getComputedStyle(document.body).backgroundColor")) == (
            color_scheme == "light"
        )


def test_the_first_screen_gives_the_p_values_of_compare(open_report, fusions_run):
    findings = open_report(fusions_run.path, PHONE).inner_text("#findings")
    differences = emovote.compare(fusions_run, rules=["sum"]).differences
    assert len(differences) == 2
    assert all(f"p = {difference.p:.3f}" in findings for difference in differences)


def test_the_explorer_reproduces_every_fusion_and_scores_other_subsets(open_report, fusions_run):
    page, run = open_report(fusions_run.path), fusions_run

    def assert_shows_score(probabilities):
        uar = 100 * recall_score(run.y_true, probabilities.argmax(1), average="macro")
        assert float(page.inner_text("#subset-score")) == pytest.approx(uar, abs=0.051)

    for fusion in run.fusions:
        page.select_option("[name=method]", fusion)
        assert_shows_score(run.get_outputs(fusion))
        row = page.locator("#results tr", has_text=fusion).first
        assert row.locator("td").first.inner_text() == page.inner_text("#subset-score")
    page.get_by_label("r1", exact=True).uncheck()
    assert_shows_score(run.fuse_votes(["r2", "r3"], "logistic"))
    page.select_option("[name=method]", "rule:sign")
    page.get_by_role("button", name="None").click()
    assert page.inner_text("#subset-status") == "Select a voter."
    for voter in ("r0", "r5"):
        page.get_by_label(voter, exact=True).press("Space")
    assert_shows_score(run.fuse_votes(["r0", "r5"], "sign"))


def test_a_subset_that_is_not_precomputed_gives_a_working_command(open_report, tmp_path, capsys):
    page = open_report(
        write_run_to(
            with_recipe(simulate_run([1] * 7, utterances_per_speaker=8), {"max": {"rule": "max"}}), tmp_path
        ).path
    )
    for voter in ("r0", "r1", "r2"):
        page.get_by_label(voter, exact=True).press("Space")
    assert page.inner_text("#subset-score") == "none"
    arguments = page.inner_text("#subset-status").partition("run: emovote ")[2].split()
    app([str(tmp_path) if argument == "RUN" else argument for argument in arguments], standalone_mode=False)
    assert "4 recognizers" in capsys.readouterr().out


def test_regression_errors_are_filtered_by_target(open_report, tmp_path):
    page = open_report(write_run_to(simulate_regression(), tmp_path).path)
    page.get_by_role("button", name="valence").press("Enter")
    assert {row.split()[3] for row in page.locator("#errors tbody tr:visible").all_inner_texts()} == {"valence"}


def test_the_keyboard_filters_the_errors_by_cell(open_report, fusions_run):
    page = open_report(fusions_run.path)
    page.get_by_role("link", name="Errors").press("Enter")
    for key in ("Tab", "ArrowRight", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    is_error = (fusions_run.y_true == 1) & (fusions_run.get_outputs("fusion:ann").argmax(1) == 2)
    listed = [row.split() for row in page.locator("#errors tbody tr:visible").all_inner_texts()]
    assert {row[1] for row in listed} == {fusions_run.test_utterances[row].id for row in np.flatnonzero(is_error)}
    assert page.inner_text("#error-count") == f"c1 predicted as c2: {is_error.sum()} in total, {is_error.sum()} listed."
    for key in ("Tab", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#errors tbody tr:visible button").first).to_be_focused()
    for key in ("Shift+Tab", "Enter"):
        page.keyboard.press(key)
    assert page.locator("#errors tbody tr:visible").count() == len(read_csv(fusions_run.path / "tables" / "errors.csv"))


def assert_plays(page):
    page.locator("#errors button").first.click()
    page.wait_for_function("() => document.getElementById('player').currentTime > 0")
    assert page.inner_text("#playback-error") == ""


def test_user_text_is_escaped_and_audio_is_embedded_only_on_request(open_report, rows, tmp_path):
    names = dict(zip(("anger", "happiness", "neutral", "sadness"), INJECTION_LABELS, strict=True))
    rows[0] |= {"file": shutil.copy(rows[0]["file"], tmp_path / "=<b>& #1.wav"), "emotion": "sadness"}
    renamed = [row | {"emotion": names[row["emotion"]], "speaker": f"@<i>{row['speaker']}"} for row in rows]
    corpus = write_table(tmp_path / "<u>.csv", [*renamed, renamed[0] | {"file": "<img src=y>.wav"}])
    run = emovote.evaluate(corpus, tmp_path / "run", overrides=SMALL_OVERRIDES["classic"], jobs=1, embed_audio=True)
    other_directory = tmp_path / "elsewhere" / "inbox"
    other_directory.mkdir(parents=True)
    shutil.copy(run.path / "report.html", other_directory)
    page = open_report(other_directory)
    assert all(label in page.inner_text("#classes") for label in INJECTION_LABELS)
    assert "<img src=y>.wav" in page.inner_text("#left-out")
    assert "@<i>male1" in page.inner_text("#folds")
    assert (page.locator("script").count(), page.locator("img, i, u").count()) == (2, 0)
    assert_plays(page)

    write_run_to(run, tmp_path / "linked")
    assert "base64" not in (tmp_path / "linked" / "report.html").read_text("utf-8")
    assert_plays(open_report(tmp_path / "linked"))
    shutil.copy(tmp_path / "linked" / "report.html", other_directory)
    open_report(other_directory).locator("#errors button").first.click()
    expect(page.locator("#playback-error")).to_contain_text("was not found")
