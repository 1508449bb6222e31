// The card of one uploaded file or microphone recording: its waveform, segments and predictions.

import { createTag } from "./colours.js";
import { createElement, getElement, setChildren, setCurrentItem } from "./dom.js";
import { formatPercent, formatTime, formatTimeRange } from "./format.js";
import { Player } from "./player.js";
import {
  createPredictionPanel,
  describeSettings,
  formatPrediction,
  formatShortPrediction,
  getPredictionColour,
  isDoubtful,
  parsePrediction,
} from "./predictions.js";
import { Waveform } from "./waveform.js";

const MIN_ZOOM_SECONDS = 20;
const VOTES_NOTE = "The baseline does not adjust the voters' predictions, so they can differ from the label.";
const DOUBT_NOTE = "A question mark follows a label whose probability is under 60%.";
// All other rejection kinds apply to the whole recording.
const SEGMENT_REJECTION_PREFIX = "telephone band:";
const ARROW_STEPS = { ArrowUp: -1, ArrowDown: 1 };

export class RecordingCard {
  #model;
  #segments = [];
  #selectedIndex = -1;
  #abortController = new AbortController();
  #waveform = new Waveform((seconds) => this.#player.play(seconds));
  #player = new Player((seconds) => this.#waveform.showTime(seconds));
  #audioPanel = createElement("div", { hidden: "" }, this.#waveform.element, this.#player.element);
  #status = createElement("p", { class: "label-fractions muted" });
  #errorMessage = createElement("p", { class: "error-message", role: "alert" });
  #list = createElement("ol", { class: "rows", onkeydown: (event) => this.#handleArrowKey(event) });
  #prediction = createElement("div");
  #notes = createElement("p", { class: "notes muted" });
  #panes = createElement(
    "div",
    { class: "panes", hidden: "" },
    createElement("div", {}, createElement("h4", {}, "Select a segment to play it"), this.#list),
    this.#prediction,
    this.#notes,
  );

  constructor(name, model, status) {
    this.#model = model;
    const remove = createElement(
      "button",
      { "aria-label": `Remove ${name}`, onclick: () => this.#removeCard() },
      "Remove",
    );
    const title = createElement(
      "div",
      { class: "title" },
      createElement("div", {}, createElement("h3", {}, name), this.#status),
      remove,
    );
    const children = [title, this.#errorMessage, this.#audioPanel, this.#panes];
    this.element = createElement("article", { class: "card", "aria-label": name }, children);
    this.setStatus(status);
  }

  /** Aborted when the card is removed. */
  get abortSignal() {
    return this.#abortController.signal;
  }

  setStatus(text) {
    setChildren(this.#status, text);
  }

  showFailure(message) {
    this.#errorMessage.textContent = message;
  }

  drawPeaks(peaks) {
    this.#audioPanel.hidden = false;
    this.#waveform.drawPeaks(peaks);
  }

  setAudio(wav, peaks) {
    this.drawPeaks(peaks);
    this.#player.loadAudio(wav, peaks.seconds);
    if (peaks.seconds > MIN_ZOOM_SECONDS) this.#player.element.append(this.#createZoomButton());
  }

  /** Add one row of `/v1/predict`, and return its prediction as text. */
  addRow(row) {
    if (row.start === null || (row.error && !row.error.startsWith(SEGMENT_REJECTION_PREFIX))) {
      this.showFailure(`No prediction${row.channel ? ` for channel ${row.channel}` : ""}: ${row.error}.`);
      return row.error;
    }
    const { start, end, channel } = row;
    const prediction = parsePrediction(row, this.#model);
    const index = this.#segments.push({ start, end, channel, prediction }) - 1;
    const [colour, play] = [getPredictionColour(prediction), () => this.#playSegment(index)];
    const children = [
      createElement("span", { class: "time" }, formatTime(start)),
      " ",
      createTag(formatPrediction(prediction), colour),
    ];
    if (channel) children.push(" ", createElement("span", { class: "time" }, `channel ${channel}`));
    const name = formatShortPrediction(prediction);
    this.#waveform.addSegment({ start, end, channel, colour, name, isDoubtful: isDoubtful(prediction) }, play);
    this.#list.append(createElement("li", {}, createElement("button", { onclick: play, tabindex: -1 }, children)));
    this.#panes.hidden = false;
    return formatPrediction(prediction);
  }

  selectLatestSegment() {
    this.#selectSegment(this.#segments.length - 1);
  }

  /** Show the summary. Call it after the last row. */
  showSummary() {
    if (this.#selectedIndex < 0) this.#selectSegment(0);
    const channels = [...new Set(this.#segments.map((segment) => segment.channel))].sort();
    const children = channels.map((channel) => {
      const fractions = computeLabelFractions(this.#segments.filter((segment) => segment.channel === channel)).map(
        ([label, fraction]) => createElement("span", {}, createTag(label), ` ${formatPercent(fraction)}`),
      );
      const title = createElement("span", {}, channel ? `Channel ${channel}:` : "Speech time by label:");
      return fractions.length ? createElement("span", {}, title, fractions) : null;
    });
    setChildren(this.#status, children);
  }

  #playSegment(index) {
    this.#selectSegment(index);
    this.#player.play(this.#segments[index].start, this.#segments[index].end);
  }

  #selectSegment(index) {
    const segment = this.#segments[index];
    if (!segment) return;
    this.#selectedIndex = index;
    setCurrentItem(this.#list, index);
    this.#waveform.selectSegment(index);
    const title = segment.channel ? `Prediction for channel ${segment.channel}` : "Prediction";
    setChildren(
      this.#prediction,
      createPredictionPanel(segment.prediction, `${title}, ${formatTimeRange(segment.start, segment.end)}`),
    );
    const notes = [describeSettings(this.#model, segment.prediction)];
    if (this.#segments.some(({ prediction }) => isDoubtful(prediction))) notes.push(DOUBT_NOTE);
    if (this.#segments.some(differsFromAllVoters)) notes.push(VOTES_NOTE);
    this.#notes.textContent = notes.join(" ");
  }

  #handleArrowKey(event) {
    if (!(event.key in ARROW_STEPS)) return;
    event.preventDefault();
    this.#selectSegment(this.#selectedIndex + ARROW_STEPS[event.key]);
  }

  #createZoomButton() {
    const button = createElement("button", { "aria-pressed": false }, "Zoom");
    button.addEventListener("click", () => {
      button.ariaPressed = button.ariaPressed !== "true";
      this.#waveform.setZoom(button.ariaPressed === "true");
    });
    return button;
  }

  #removeCard() {
    this.#abortController.abort();
    this.#player.loadAudio(null);
    this.element.remove();
    getElement("choose-files").focus();
  }
}

const differsFromAllVoters = ({ prediction }) =>
  (prediction.baseline ?? "none") !== "none" && prediction.votes.every(([, vote]) => vote !== prediction.label);

/** Return [label, fraction of the labelled duration] pairs in descending order. */
function computeLabelFractions(segments) {
  const secondsByLabel = new Map();
  let total = 0;
  for (const { start, end, prediction } of segments.filter((segment) => segment.prediction.label)) {
    secondsByLabel.set(prediction.label, (secondsByLabel.get(prediction.label) ?? 0) + (end - start));
    total += end - start;
  }
  const fractions = [...secondsByLabel].map(([label, seconds]) => [label, seconds / total]);
  return fractions.sort((first, second) => second[1] - first[1]);
}
