// Uploads of dropped or selected files, one at a time.

import { buildUrl, getBlob, getJson } from "./api.js";
import { announceText, getElement } from "./dom.js";
import { formatCount } from "./format.js";
import { RecordingCard } from "./recording.js";
import { computePeaks } from "./wav.js";

const MEGABYTE = 2 ** 20;
let uploadQueue = Promise.resolve();

export function setUpUploads(model) {
  const [input, dropZone] = [getElement("files"), getElement("drop")];
  const limitMegabytes = Math.floor(model.limits.upload_bytes / MEGABYTE);
  const minutes = Math.floor(model.limits.upload_seconds / 60);
  getElement("upload-note").textContent =
    `Audio or video, up to ${limitMegabytes} MB and ${minutes} minutes. The server stores no uploads.`;
  getElement("choose-files").addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    addFiles([...input.files], model);
    input.value = "";
  });
  // A file may be dropped anywhere, as the browser would otherwise leave the page to show it.
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    dropZone.classList.add("dragover");
  });
  document.addEventListener("dragleave", () => dropZone.classList.remove("dragover"));
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    dropZone.classList.remove("dragover");
    addFiles([...event.dataTransfer.files], model);
  });
}

function addFiles(files, model) {
  if (!files.length) return;
  location.hash = "predict";
  const recordings = files.map((file) => new RecordingCard(file.name, model, "Queued…"));
  getElement("recordings").prepend(...recordings.map((recording) => recording.element));
  files.forEach((file, index) => {
    uploadQueue = uploadQueue.then(() => predictFile(file, recordings[index], model));
  });
}

async function predictFile(file, recording, model) {
  const upload = { method: "POST", body: file, signal: recording.abortSignal };
  try {
    await checkFile(file, model.limits.upload_bytes);
    recording.setStatus("Processing…");
    // The server decodes the file, because a browser supports fewer formats and its timestamps may differ.
    const wav = await getBlob(buildUrl("v1/audio", { name: file.name }), upload);
    recording.setAudio(wav, await computePeaks(wav));
    const rows = await getJson(buildUrl("v1/predict", { name: file.name, timeline: true, votes: true }), upload);
    rows.forEach((row) => recording.addRow(row));
    announceText(`${file.name} is ready.`);
  } catch (error) {
    recording.showFailure(error.message);
  }
  recording.showSummary();
}

async function checkFile(file, maxBytes) {
  if (file.size > maxBytes) {
    throw new Error(
      `It has ${formatCount(file.size)} bytes, and the limit is ${formatCount(maxBytes)}. Compress or split it.`,
    );
  }
  try {
    await file.stream().getReader().read();
  } catch {
    throw new Error("It cannot be read. If it is a directory, drop the files in it instead.");
  }
}
