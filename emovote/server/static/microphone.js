// Microphone input. Samples stream to the server, which returns a prediction at the end of each segment.

import { buildUrl } from "./api.js";
import { announceText, getElement, showError } from "./dom.js";
import { pausePlayback } from "./player.js";
import { RecordingCard } from "./recording.js";
import { encodeWav, Peaks } from "./wav.js";

// The page buffers the audio for playback, so its duration is limited.
const MAX_MINUTES = 30;
// Browser audio processing would alter the model's input.
const RAW_AUDIO_CONSTRAINTS = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
const ERROR_MESSAGES = {
  NotAllowedError: "The browser does not let this page use the microphone. Allow it in the address bar, and try again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

export function setUpMicrophone(model) {
  const button = getElement("microphone");
  let controller = null;
  const setController = (next) => {
    controller = next;
    button.textContent = controller ? "Stop the microphone" : "Use the microphone";
    button.classList.toggle("recording", controller !== null);
  };
  button.addEventListener("click", async () => {
    if (controller) return controller.abort();
    setController(new AbortController());
    showError("");
    await recordAudio(model, controller).catch((error) => showError(ERROR_MESSAGES[error.name] ?? error.message));
    setController(null);
  });
  // Stop recording when the stop button's view is hidden.
  addEventListener("hashchange", () => location.hash === "#predict" || controller?.abort());
}

/** Record until `controller` is aborted. */
async function recordAudio(model, controller) {
  if (!navigator.mediaDevices) throw new Error("Microphone access requires localhost or https.");
  const ended = new Promise((resolve) => controller.signal.addEventListener("abort", resolve));
  const context = new AudioContext();
  let microphone = null;
  try {
    // Load the worklet before opening the microphone, so that the first word is not lost.
    await context.audioWorklet.addModule("static/microphone-worklet.js");
    microphone = await navigator.mediaDevices.getUserMedia({ audio: RAW_AUDIO_CONSTRAINTS });
    microphone.getTracks().forEach((track) => track.addEventListener("ended", () => controller.abort()));
    if (controller.signal.aborted) return;
    pausePlayback();
    const stream = new MicrophoneStream(model, context.sampleRate, controller);
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const workletNode = new AudioWorkletNode(context, "pcm-chunks", mono);
    workletNode.port.onmessage = (event) => stream.addChunk(event.data);
    context.createMediaStreamSource(microphone).connect(workletNode);
    await ended;
    workletNode.port.close();
    stream.end();
  } finally {
    microphone?.getTracks().forEach((track) => track.stop());
    context.close();
  }
}

/** Streams one microphone recording to the server and displays it in a card. */
class MicrophoneStream {
  #chunks = [];
  #pendingMessages = [];
  #hasEnded = false;
  #peaks;
  #recording;
  #socket;
  #controller;

  constructor(model, rate, controller) {
    const name = `Microphone, ${new Date().toLocaleTimeString()}`;
    this.#controller = controller;
    this.#peaks = new Peaks(rate);
    this.#recording = new RecordingCard(name, model, "Recording. A prediction appears after each pause.");
    this.#recording.abortSignal.addEventListener("abort", () => controller.abort());
    getElement("recordings").prepend(this.#recording.element);

    const url = new URL(buildUrl("v1/stream", { sampling_rate: rate, votes: true }), location.href);
    this.#socket = new WebSocket(url.href.replace(/^http/, "ws"));
    this.#socket.onopen = () => this.#sendMessages();
    this.#socket.onmessage = (event) => this.#handleMessage(JSON.parse(event.data));
    this.#socket.onclose = () => this.#handleClose();
  }

  addChunk(chunk) {
    this.#chunks.push(chunk);
    this.#sendMessages(chunk);
    this.#peaks.addSamples(chunk);
    this.#recording.drawPeaks(this.#peaks);
    if (this.#peaks.seconds >= 60 * MAX_MINUTES) {
      this.#recording.showFailure(`The microphone stops after ${MAX_MINUTES} minutes.`);
      this.#controller.abort();
    }
  }

  end() {
    this.#sendMessages("end");
    if (!this.#recording.abortSignal.aborted)
      this.#recording.setAudio(encodeWav(this.#chunks, this.#peaks.rate), this.#peaks);
    this.#chunks = [];
  }

  #sendMessages(...messages) {
    this.#pendingMessages.push(...messages);
    if (this.#socket.readyState !== WebSocket.OPEN) return;
    for (const message of this.#pendingMessages.splice(0)) this.#socket.send(message);
  }

  #handleMessage(message) {
    if (message.type === "answer") {
      announceText(this.#recording.addRow(message.row));
      this.#recording.selectLatestSegment();
    }
    if (message.type === "error") this.#recording.showFailure(message.detail);
    this.#hasEnded = message.type === "end" || message.type === "error";
  }

  #handleClose() {
    if (!this.#hasEnded) this.#recording.showFailure("The connection to the server was lost.");
    this.#recording.showSummary();
    this.#controller.abort();
  }
}
