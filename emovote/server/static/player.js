// Playback of a recording or a segment. Only one player is active at a time.

import { createElement, setEnabled } from "./dom.js";
import { formatTime } from "./format.js";

const TICK_MILLISECONDS = 20;
let activePlayer = null;

export const pausePlayback = () => activePlayer?.pause();

export class Player {
  #audio = createElement("audio");
  #button = createElement("button", { class: "play", onclick: () => this.togglePlayback() }, "Play");
  #slider = createElement("input", { type: "range", step: "any", value: 0, "aria-label": "Position" });
  #time = createElement("span", { class: "time" });
  #durationSeconds = 0;
  #stopSeconds = Infinity;
  #timer = null;
  #onTime;
  element = createElement("div", { class: "player" }, this.#button, this.#slider, this.#time, this.#audio);

  /** `onTime` receives the playback position in seconds. */
  constructor(onTime) {
    this.#onTime = onTime;
    this.#slider.addEventListener("input", () => this.#seek(this.#slider.valueAsNumber));
    for (const eventType of ["play", "pause", "emptied"])
      this.#audio.addEventListener(eventType, () => this.#showState());
    this.loadAudio(null);
  }

  loadAudio(wav, seconds = 0) {
    URL.revokeObjectURL(this.#audio.src);
    if (wav) this.#audio.src = URL.createObjectURL(wav);
    else this.#audio.removeAttribute("src");
    this.#audio.load();
    this.#durationSeconds = seconds;
    this.#slider.max = seconds;
    this.#slider.disabled = !seconds;
    setEnabled(this.#button, seconds > 0);
    this.#seek(0);
  }

  play(start, end = Infinity) {
    if (!this.#durationSeconds) return;
    if (activePlayer !== this) pausePlayback();
    activePlayer = this;
    this.#seek(start);
    this.#stopSeconds = end;
    // Rejected if another recording loads first or the autoplay policy blocks it. The button then stays "Play".
    this.#audio.play().catch(() => this.#showState());
  }

  pause() {
    this.#audio.pause();
  }

  togglePlayback() {
    if (this.#audio.paused) this.play(this.#audio.ended ? 0 : this.#audio.currentTime);
    else this.pause();
  }

  #seek(seconds) {
    this.#audio.currentTime = seconds;
    this.#stopSeconds = Infinity;
    this.#showTime();
  }

  #showState() {
    this.#button.textContent = this.#audio.paused ? "Play" : "Pause";
    clearInterval(this.#timer);
    if (!this.#audio.paused) this.#timer = setInterval(() => this.#handleTick(), TICK_MILLISECONDS);
    this.#showTime();
  }

  #handleTick() {
    if (this.#audio.currentTime >= this.#stopSeconds) this.pause();
    this.#showTime();
  }

  #showTime() {
    const time = this.#audio.currentTime;
    this.#slider.value = time;
    this.#slider.ariaValueText = formatTime(time);
    this.#time.textContent = `${formatTime(time)} / ${formatTime(this.#durationSeconds)}`;
    this.#onTime(time);
  }
}
