// Encoding 16-bit mono WAV files and computing their peaks.

const HEADER_BYTES = 44;
const RATE_OFFSET = 24;
const PEAKS_PER_SECOND = 200;
const READ_CHUNK_BYTES = 1 << 22;

/** The maximum absolute sample of each 5 ms frame, for drawing the waveform. */
export class Peaks {
  values = [];
  #sampleCount = 0;

  constructor(rate) {
    this.rate = rate;
  }

  get seconds() {
    return this.#sampleCount / this.rate;
  }

  addSamples(samples) {
    const frameLength = Math.round(this.rate / PEAKS_PER_SECOND);
    for (const sample of samples) {
      if (this.#sampleCount++ % frameLength === 0) this.values.push(0);
      const last = this.values.length - 1;
      this.values[last] = Math.max(this.values[last], Math.abs(sample));
    }
  }
}

export async function computePeaks(wav) {
  const header = new DataView(await wav.slice(0, HEADER_BYTES).arrayBuffer());
  const peaks = new Peaks(header.getUint32(RATE_OFFSET, true));
  for (let start = HEADER_BYTES; start < wav.size; start += READ_CHUNK_BYTES) {
    peaks.addSamples(new Int16Array(await wav.slice(start, start + READ_CHUNK_BYTES).arrayBuffer()));
  }
  return peaks;
}

export function encodeWav(chunks, rate) {
  const bytes = chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
  const [PCM, CHANNELS, SAMPLE_BYTES, FORMAT_BYTES] = [1, 1, 2, 16];
  const header = [
    ...["RIFF", Uint32Array.of(HEADER_BYTES - 8 + bytes), "WAVE"],
    ...["fmt ", Uint32Array.of(FORMAT_BYTES), Uint16Array.of(PCM, CHANNELS)],
    ...[Uint32Array.of(rate, rate * SAMPLE_BYTES), Uint16Array.of(SAMPLE_BYTES, 8 * SAMPLE_BYTES)],
    ...["data", Uint32Array.of(bytes)],
  ];
  return new Blob([...header, ...chunks], { type: "audio/wav" });
}
