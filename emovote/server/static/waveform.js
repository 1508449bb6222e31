// The waveform with its coloured segments. It is hidden from assistive technology:
// the segment list and the player provide the same functions to keyboards and screen readers.

import { createElement } from "./dom.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const COLUMNS = 900;
const ZOOMED_PIXELS_PER_SECOND = 60;
const ZOOMED_COLUMNS_PER_SECOND = 20;
// Limits the peak normalization, so that background noise does not look like speech.
const MIN_FULL_SCALE = 1000;
// In percent of the height. The labels use the space above the waveform.
const [CENTRE_PERCENT, AMPLITUDE_PERCENT] = [58, 38];

export class Waveform {
  #overlay = document.createElementNS(SVG_NAMESPACE, "path");
  #svg = document.createElementNS(SVG_NAMESPACE, "svg");
  #segments = createElement("div");
  #track = createElement(
    "div",
    { class: "track" },
    this.#segments,
    this.#svg,
    createElement("div", { class: "playhead" }),
  );
  #peaks = null;
  #zoomed = false;
  #laneCount = 1;
  element = createElement("div", { class: "waveform", "aria-hidden": true, tabindex: -1 }, this.#track);

  /** `onSeek` receives the time in seconds of a click outside the segments. */
  constructor(onSeek) {
    this.#svg.setAttribute("preserveAspectRatio", "none");
    this.#svg.append(this.#overlay);
    this.#track.addEventListener("click", (event) => {
      if (event.target.closest(".segment") || !this.#peaks) return;
      const { left, width } = this.#track.getBoundingClientRect();
      onSeek(((event.clientX - left) / width) * this.#peaks.seconds);
    });
    this.drawPeaks(null);
  }

  drawPeaks(peaks) {
    this.#peaks = peaks;
    const seconds = peaks?.seconds || 1;
    const heights = poolPeaks(peaks?.values ?? [], this.#zoomed ? seconds * ZOOMED_COLUMNS_PER_SECOND : COLUMNS);
    const width = Math.max(heights.length, 1);
    this.#track.style.setProperty("--seconds", seconds);
    this.#track.style.width = this.#zoomed ? `${seconds * ZOOMED_PIXELS_PER_SECOND}px` : "";
    this.#svg.setAttribute("viewBox", `0 0 ${width} 100`);
    this.#overlay.setAttribute("d", `M-1,-1H${width + 1}V101H-1Z${buildOutlinePath(heights)}`);
  }

  setZoom(zoomed) {
    this.#zoomed = zoomed;
    this.drawPeaks(this.#peaks);
    this.#scrollToSelection();
  }

  /** Set the waveform's colour outside the segments. */
  setColour(colour) {
    this.#track.style.background = colour;
  }

  /** Each channel has its own lane, because segments of two channels can overlap in time. */
  addSegment({ start, end, channel, name, colour, isDoubtful }, onClick) {
    const lane = channel ?? 1;
    this.#laneCount = Math.max(this.#laneCount, lane);
    this.#track.style.setProperty("--lane-count", this.#laneCount);
    const styleVariables = { "--start": start, "--length": end - start, "--lane": lane, "--colour": colour };
    const label = createElement("span", {}, createElement("b", {}, name));
    const classNames = ["segment", lane === 2 && "second-lane", isDoubtful && "doubtful"].filter(Boolean).join(" ");
    this.#segments.append(
      createElement("div", { class: classNames, title: name, onclick: onClick, ...styleVariables }, label),
    );
  }

  selectSegment(index) {
    this.#selectedSegment?.classList.remove("selected");
    this.#segments.children[index].classList.add("selected");
    this.#scrollToSelection();
  }

  showTime(seconds) {
    this.#track.lastChild.style.setProperty("--time", seconds || -1);
  }

  get #selectedSegment() {
    return this.#segments.querySelector(".selected");
  }

  #scrollToSelection() {
    if (!this.#selectedSegment) return;
    const { offsetLeft, offsetWidth } = this.#selectedSegment;
    const minScrollLeft = offsetLeft + offsetWidth - this.element.clientWidth;
    this.element.scrollLeft = Math.min(offsetLeft, Math.max(this.element.scrollLeft, minScrollLeft));
  }
}

/** Max-pool `peaks` into at most `maxColumns` heights between 0 and 1. */
function poolPeaks(peaks, maxColumns) {
  const heights = new Array(Math.min(peaks.length, Math.round(maxColumns))).fill(0);
  let fullScale = MIN_FULL_SCALE;
  peaks.forEach((peak, index) => {
    const column = Math.floor((index * heights.length) / peaks.length);
    heights[column] = Math.max(heights[column], peak);
    fullScale = Math.max(fullScale, peak);
  });
  return heights.map((height) => height / fullScale);
}

function buildOutlinePath(heights) {
  if (!heights.length) return "";
  const MIN_HALF_HEIGHT = 0.5;
  const buildEdge = (side) =>
    heights.map(
      (height, column) =>
        `${column + 0.5},${(CENTRE_PERCENT + side * (MIN_HALF_HEIGHT + AMPLITUDE_PERCENT * height)).toFixed(1)}`,
    );
  return `M${[...buildEdge(-1), ...buildEdge(1).reverse()].join(" ")}Z`;
}
