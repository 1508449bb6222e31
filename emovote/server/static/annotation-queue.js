// The annotation queue: one page of recordings in the selected order, and the current recording.

import { formatAnnotation } from "./annotation-controls.js";
import { buildUrl, getJson } from "./api.js";
import { createElement, getElement, setChildren, setCurrentItem, setEnabled } from "./dom.js";
import { formatCount, formatTimeRange } from "./format.js";
import { formatPrediction } from "./predictions.js";

const PAGE_SIZE = 50;
const PREDICTION_ORDERS = ["doubt", "error"];

export function formatRecordingName({ file, start, end, channel, track }) {
  const hasTimeRange = start !== null || end !== null;
  const parts = [
    file,
    hasTimeRange && formatTimeRange(start, end),
    track && `track ${track}`,
    channel && `channel ${channel}`,
  ];
  return parts.filter(Boolean).join(", ");
}

export class AnnotationQueue {
  #recordings = [];
  #index = 0;
  #offset = 0;
  #predictionCount = 0;
  #filters = {};
  #list = getElement("queue-rows");
  #onSelect;

  /** `onSelect` receives the recording that was clicked. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
  }

  get current() {
    return this.#recordings[this.#index] ?? null;
  }

  /** How the recordings were selected, which determines whether they are a random sample. */
  get pickedBy() {
    return this.#filters.search.trim() ? "search" : this.#filters.order;
  }

  get hasPrevious() {
    return this.#index > 0 || this.#offset > 0;
  }

  isUpToDate(predictionCount) {
    return predictionCount === this.#predictionCount;
  }

  async applyFilters() {
    this.#filters = Object.fromEntries(new FormData(getElement("filters")));
    await this.#loadPage(0);
  }

  /**
   * The offset counts only the rows of this page that still match the filter, since annotating changes that.
   * Only the unreviewed list wraps around, to the skipped recordings. In the others a key would overwrite a label.
   */
  async loadNextPage() {
    const predicates = {
      waiting: (candidate) => !candidate.correction,
      reviewed: (candidate) => candidate.correction,
      all: () => true,
    };
    const offset = this.#offset + this.#recordings.filter(predicates[this.#filters.show]).length;
    const page = await this.#fetchPage(offset);
    if (page.recordings.length) this.#showPage(page, offset);
    else if (this.#filters.show === "waiting") await this.#loadPage(0);
    else this.#selectRow(this.#recordings.length);
  }

  async loadPreviousPage() {
    await this.#loadPage(Math.max(this.#offset - PAGE_SIZE, 0));
  }

  async selectNext() {
    if (this.#index + 1 < this.#recordings.length) this.#selectRow(this.#index + 1);
    else await this.loadNextPage();
  }

  async selectPrevious() {
    if (this.#index > 0) return this.#selectRow(this.#index - 1);
    const offset = this.#offset;
    if (!offset) return;
    await this.loadPreviousPage();
    this.#selectRow(Math.min(offset, this.#recordings.length) - 1);
  }

  /** Update `recording` and make it current. Insert it if it is not on this page. */
  setCurrent(recording) {
    const index = this.#recordings.findIndex((candidate) => candidate.row === recording.row);
    if (index < 0) this.#recordings.splice(this.#index, 0, recording);
    else this.#recordings[(this.#index = index)] = recording;
    this.#renderRows();
  }

  /** Fetch new predictions and sort again. After user input, only the rows after the current one move. */
  async refreshPredictions(predictionCount, hasInteracted) {
    if (this.isUpToDate(predictionCount)) return;
    const rows = this.#recordings.map((recording) => ["row", recording.row]);
    if (rows.length) this.#recordings = await getJson(buildUrl("v1/desk/recordings", rows));
    if (PREDICTION_ORDERS.includes(this.#filters.order)) {
      const page = await this.#fetchPage(this.#offset);
      const fixed = hasInteracted() ? this.#recordings.slice(0, this.#index + 1) : [];
      const upcoming = page.recordings.filter((candidate) => !fixed.some((other) => other.row === candidate.row));
      this.#recordings = [...fixed, ...upcoming].slice(0, this.#recordings.length);
    }
    this.#predictionCount = predictionCount;
    this.#renderRows();
  }

  #fetchPage(offset) {
    return getJson(buildUrl("v1/desk/queue", { ...this.#filters, offset, limit: PAGE_SIZE }));
  }

  async #loadPage(offset) {
    this.#showPage(await this.#fetchPage(offset), offset);
  }

  #showPage({ recordings, total, judged: predictionCount }, offset) {
    [this.#recordings, this.#predictionCount, this.#offset, this.#index] = [recordings, predictionCount, offset, 0];
    const last = offset + recordings.length;
    getElement("page-range").textContent = total
      ? `${formatCount(offset + 1)} to ${formatCount(last)} of ${formatCount(total)}`
      : "None";
    setEnabled(getElement("previous-page"), offset > 0);
    setEnabled(getElement("next-page"), last < total);
    this.#renderRows();
    this.#selectRow(0);
  }

  #selectRow(index) {
    this.#index = index;
    setCurrentItem(this.#list, index);
  }

  /** Reuse the buttons, to preserve the focus and the scroll position. */
  #renderRows() {
    while (this.#list.children.length > this.#recordings.length) this.#list.lastChild.remove();
    this.#recordings.forEach((recording, index) => {
      if (!this.#list.children[index]) {
        const button = createElement("button", {
          tabindex: -1,
          onclick: () => this.#onSelect(this.#recordings[index]),
        });
        this.#list.append(createElement("li", {}, button));
      }
      setChildren(this.#list.children[index].firstChild, renderRow(recording));
    });
    if (this.#list.querySelector("[aria-current]")?.parentNode !== this.#list.children[this.#index]) {
      this.#selectRow(this.#index);
    }
  }
}

function renderRow(recording) {
  const { original, answer: prediction, correction } = recording;
  const annotations = [
    original && createElement("span", {}, `Corpus: ${formatAnnotation(original)} `),
    createElement("span", {}, `Model: ${prediction ? formatPrediction(prediction) : "…"} `),
    correction && createElement("span", { class: "correction" }, `You: ${formatAnnotation(correction)}`),
  ];
  return [
    createElement("span", { class: "row-name" }, formatRecordingName(recording)),
    createElement("span", { class: "row-annotations" }, annotations),
  ];
}
