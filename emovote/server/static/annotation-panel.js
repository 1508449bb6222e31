// The current recording's panel: its metadata, audio and prediction.

import { formatAnnotation } from "./annotation-controls.js";
import { formatRecordingName } from "./annotation-queue.js";
import { getBlob } from "./api.js";
import { announceText, createElement, getElement, setChildren, setText } from "./dom.js";
import { Player } from "./player.js";
import { createPredictionPanel, getPredictionColour } from "./predictions.js";
import { computePeaks } from "./wav.js";
import { Waveform } from "./waveform.js";

const MAX_AUDIO_SECONDS = 3600;

export class RecordingPanel {
  #waveform = new Waveform((seconds) => this.player.play(seconds));
  #errorMessage = createElement("p", { class: "error-message", role: "alert" });
  #loadController = new AbortController();
  #displayed = null;
  player = new Player((seconds) => this.#waveform.showTime(seconds));

  constructor() {
    setChildren(getElement("panel-audio"), this.#waveform.element, this.player.element, this.#errorMessage);
  }

  /** With `autoplay`, a newly displayed recording plays as soon as it has loaded. */
  showRecording(recording, autoplay) {
    if (JSON.stringify(recording) === JSON.stringify(this.#displayed) && recording) return;
    if (recording?.row !== this.#displayed?.row) this.#loadAudio(recording, autoplay);
    this.#displayed = recording;
    getElement("panel-body").hidden = !recording;
    getElement("panel-empty").hidden = Boolean(recording);
    setChildren(getElement("panel-prediction"), recording && renderPrediction(recording.answer));
    if (!recording) return;
    getElement("panel-name").title = getElement("panel-name").textContent = formatRecordingName(recording);
    setText(getElement("panel-metadata"), formatMetadata(recording));
    this.#waveform.setColour(recording.answer ? getPredictionColour(recording.answer) : "");
  }

  async #loadAudio(recording, autoplay) {
    this.#loadController.abort();
    const { signal } = (this.#loadController = new AbortController());
    this.player.loadAudio(null);
    this.#waveform.drawPeaks(null);
    setText(this.#errorMessage, "");
    if (!recording) return;
    announceText(formatRecordingName(recording));
    try {
      const wav = await getBlob(`v1/desk/recordings/${recording.row}/audio`, { signal });
      const peaks = await computePeaks(wav);
      signal.throwIfAborted();
      this.#waveform.drawPeaks(peaks);
      this.player.loadAudio(wav, peaks.seconds);
      if (peaks.seconds >= MAX_AUDIO_SECONDS) setText(this.#errorMessage, "Only its first hour can be played here.");
      if (autoplay) this.player.play(0);
    } catch (error) {
      if (!signal.aborted) setText(this.#errorMessage, error.message);
    }
  }
}

function formatMetadata({ speaker, original, correction }) {
  const fields = [
    speaker && `Speaker: ${speaker}`,
    original && `Corpus: ${formatAnnotation(original)}`,
    correction && `Your correction: ${formatAnnotation(correction)}`,
  ];
  return fields.filter(Boolean).join(" · ");
}

function renderPrediction(prediction) {
  const title = "Model prediction";
  return prediction
    ? createPredictionPanel(prediction, title)
    : createElement("div", {}, createElement("h4", {}, title), "The prediction is pending.");
}
