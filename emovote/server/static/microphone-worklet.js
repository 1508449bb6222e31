// Runs on the audio thread, and posts the microphone's samples to the page as 16-bit chunks.

const CHUNK_SECONDS = 0.1;
const INT16_MAX = 32767;

class PcmChunkProcessor extends AudioWorkletProcessor {
  #chunk = new Int16Array(Math.round(CHUNK_SECONDS * sampleRate));
  #sampleCount = 0;

  process([channels]) {
    for (const sample of channels[0] ?? []) {
      this.#chunk[this.#sampleCount++] = Math.round(INT16_MAX * Math.max(-1, Math.min(1, sample)));
      if (this.#sampleCount === this.#chunk.length) {
        this.port.postMessage(this.#chunk);
        this.#sampleCount = 0;
      }
    }
    return true;
  }
}

registerProcessor("pcm-chunks", PcmChunkProcessor);
