// The annotation UI. Actions are serialized, so that fast typing cannot label the wrong recording.

import { showAdaptation } from "./annotation-adaptation.js";
import { CONTROLS_BY_TASK, formatAnnotation } from "./annotation-controls.js";
import { RecordingPanel } from "./annotation-panel.js";
import { AnnotationQueue, formatRecordingName } from "./annotation-queue.js";
import { registerShortcuts } from "./annotation-shortcuts.js";
import { buildUrl, getJson, sendJson, sleep } from "./api.js";
import { getElement, isEnabled, setEnabled, setText, showError } from "./dom.js";
import { formatCount, formatQuantity } from "./format.js";
import { describeSettings } from "./predictions.js";

const POLL_SECONDS = 1.5;
const HTTP_CONFLICT = 409;
const DEBOUNCE_MILLISECONDS = 250;

export class AnnotationView {
  #queue = new AnnotationQueue((recording) =>
    this.#enqueueAction(() => this.#queue.setCurrent(recording), { focus: false }),
  );
  #panel = new RecordingPanel();
  #controls;
  #summary;
  // The response to each change, oldest first. It contains the replaced correction, which may come from
  // another annotator and be newer than this page's queue.
  #history = [];
  #pending = Promise.resolve();
  #failureCount = 0;
  #hasInteracted = false;

  constructor(summary, model) {
    this.#summary = summary;
    if (!summary.split) setText(getElement("annotation-settings"), describeSettings(model));
    this.#controls = new CONTROLS_BY_TASK[summary.task]((annotation) =>
      this.#enqueueAction(() => this.#saveAnnotation(annotation)),
    );
    getElement("annotate-view").dataset.task = summary.task;
    if (!summary.labelled) getElement("filters").querySelector("[value=error]").remove();
  }

  async initialize() {
    await this.#queue.applyFilters();
    this.#render(false);
    this.#connectButtons();
    this.#connectFilters();
    this.#connectKeys();
    for (const eventType of ["pointerdown", "keydown"]) {
      document.addEventListener(eventType, () => (this.#hasInteracted = true), { capture: true });
    }
    this.#pollSummary();
  }

  #connectButtons() {
    const connectButton = (id, action, options) =>
      getElement(id).addEventListener("click", () => isEnabled(getElement(id)) && this.#enqueueAction(action, options));
    connectButton("previous", () => this.#queue.selectPrevious());
    connectButton("next", () => this.#queue.selectNext());
    connectButton("undo", () => this.#undoChange());
    connectButton("clear", () => this.#clearCorrection());
    connectButton("previous-page", () => this.#queue.loadPreviousPage(), { focus: false, play: false });
    connectButton("next-page", () => this.#queue.loadNextPage(), { focus: false, play: false });
    connectButton("adapt-start", () => this.#startAdaptation(), { focus: false, play: false });
  }

  #connectFilters() {
    const applyFilters = (focus) => this.#enqueueAction(() => this.#queue.applyFilters(), { focus, play: false });
    let debounceTimer = null;
    getElement("filters").addEventListener("input", () => {
      clearTimeout(debounceTimer);
      debounceTimer = setTimeout(() => applyFilters(false), DEBOUNCE_MILLISECONDS);
    });
    getElement("filters").addEventListener("submit", (event) => {
      event.preventDefault();
      clearTimeout(debounceTimer);
      applyFilters(true);
    });
  }

  #connectKeys() {
    const createHandler = (action) => () => this.#enqueueAction(action, { focus: false });
    registerShortcuts({
      toggle: () => this.#panel.player.togglePlayback(),
      replay: () => this.#panel.player.play(0),
      previous: createHandler(() => this.#queue.selectPrevious()),
      next: createHandler(() => this.#queue.selectNext()),
      undo: createHandler(() => this.#undoChange()),
      clear: createHandler(() => this.#clearCorrection()),
      handleDigit: (digit) => {
        const annotation = this.#controls.getAnnotationForKey(digit);
        if (annotation) this.#enqueueAction(() => this.#saveAnnotation(annotation), { focus: false });
      },
    });
  }

  /** Actions queued behind a failed one are dropped, because they were meant for the following recordings. */
  #enqueueAction(action, { focus = true, play = true } = {}) {
    const previousFailureCount = this.#failureCount;
    // Otherwise Space, which should play, would press the same button again for the next recording.
    if (focus) getElement("panel").focus({ preventScroll: true });
    this.#pending = this.#pending.then(async () => {
      if (this.#failureCount !== previousFailureCount) return;
      try {
        await action();
        showError("");
      } catch (error) {
        this.#failureCount++;
        showError(error.message);
      }
      this.#render(play && getElement("autoplay").checked);
    });
  }

  async #saveAnnotation(annotation) {
    const current = this.#queue.current;
    if (!current) return;
    const correction = { cells: annotation, picked_by: current.picked_by || this.#queue.pickedBy };
    const change = await this.#sendChange("PUT", current, "correction", correction);
    this.#history.push(change);
    setText(
      getElement("saved"),
      `Saved: ${formatAnnotation(change.recording.correction)} for ${formatRecordingName(current)}`,
    );
    await this.#queue.selectNext();
  }

  async #clearCorrection() {
    const current = this.#queue.current;
    if (!current?.correction) return;
    this.#history.push(await this.#sendChange("DELETE", current, "correction"));
    setText(getElement("saved"), `Cleared your correction of ${formatRecordingName(current)}`);
  }

  async #undoChange() {
    if (!this.#history.length) return;
    const { recording, previous } = this.#history.at(-1);
    try {
      await this.#sendChange("POST", recording, "undo", { ...previous, expected: recording.correction });
    } catch (error) {
      if (error.status === HTTP_CONFLICT) this.#history.pop(); // it cannot succeed later, and would block earlier ones
      throw error;
    }
    this.#history.pop();
    setText(getElement("saved"), `Undone for ${formatRecordingName(recording)}`);
  }

  /** Update the page only after the server has written the change to disk. */
  async #sendChange(method, { row, id }, route, body) {
    setText(getElement("saved"), "");
    const path = buildUrl(`v1/desk/recordings/${row}/${route}`, { id });
    const { recording, previous, summary } = await sendJson(method, path, body).catch((error) => {
      throw Object.assign(error, { message: `Not saved. ${error.message}` });
    });
    this.#summary = summary;
    this.#queue.setCurrent(recording);
    return { recording, previous };
  }

  async #startAdaptation() {
    this.#summary.adaptation = await sendJson("POST", "v1/desk/adaptation");
  }

  /** Poll the summary while the server is predicting or adapting. */
  async #pollSummary() {
    for (;;) {
      await sleep(POLL_SECONDS);
      const { judged: predictionCount, recordings, failure, adaptation } = this.#summary;
      const isPredicting = predictionCount < recordings && !failure;
      if (!isPredicting && !adaptation.running && this.#queue.isUpToDate(predictionCount)) continue;
      this.#pending = this.#pending.then(() => this.#refreshSummary());
      await this.#pending;
    }
  }

  async #refreshSummary() {
    try {
      this.#summary = await getJson("v1/desk");
      await this.#queue.refreshPredictions(this.#summary.judged, () => this.#hasInteracted);
      this.#render(false);
    } catch (error) {
      setText(getElement("annotation-progress"), error.message);
    }
  }

  #render(play) {
    const recording = this.#queue.current;
    showSummary(this.#summary);
    showAdaptation(this.#summary.adaptation);
    this.#panel.showRecording(recording, play);
    this.#controls.setChoices(this.#summary.choices);
    if (recording) this.#controls.showRecording(recording);
    setEnabled(getElement("previous"), this.#queue.hasPrevious);
    setEnabled(getElement("next"), recording !== null);
    setEnabled(getElement("undo"), this.#history.length > 0);
    setEnabled(getElement("clear"), Boolean(recording?.correction));
  }
}

function showSummary({ name, table, split, recordings, judged: predictionCount, reviewed, failure, adaptation }) {
  const progress = [`${formatCount(reviewed)} of ${formatQuantity(recordings, "recording")} reviewed.`];
  if (predictionCount < recordings)
    progress.push(`The model has processed ${formatCount(predictionCount)}${failure ? "." : " so far."}`);
  if (failure) progress.push(`Prediction failed: ${failure}`);
  const source = split
    ? `These are the run's held-out predictions: ${split}.`
    : `The predictions are from “${adaptation.base}”. They are optimistic on its own training recordings.`;
  setText(getElement("annotation-name"), name);
  setText(getElement("annotation-table"), table);
  setText(getElement("annotation-progress"), progress.join(" "));
  setText(getElement("annotation-source"), source);
}
