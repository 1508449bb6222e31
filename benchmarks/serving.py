"""Benchmark streaming prediction and the server with the built-in model. The clients run on the server's machine.

agreement  how many segments of offline prediction `listen` reproduces with the same times
streaming  the latency from the end of a sentence to its prediction, with concurrent streams
http       the throughput over HTTP, compared with the library
load       the response statuses and the server's memory with 32 concurrent clients
memory     the memory of `predict - --timeline` over hours of audio
"""

import http.client
import json
import struct
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from urllib.parse import urlsplit

import numpy as np
import psutil
from common import build_parser, print_header, print_row
from websockets.sync.client import connect

import emovote
from emovote.audio import load_audio
from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.dsp.silence import trim_silence

EMOVOTE = [sys.executable, "-m", "emovote"]
CHUNK_SAMPLES = SAMPLING_RATE // 20


@contextmanager
def run_server():
    with psutil.Popen([*EMOVOTE, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, urlsplit(process.stdout.readline().split()[-1]).netloc
        finally:
            process.terminate()


def sample_recordings(directory, pattern, count, seed=0):
    return list(np.random.default_rng(seed).choice(sorted(directory.rglob(pattern)), count, replace=False))


def get_rss_megabytes(process):
    return round(process.memory_info().rss / 2**20)


def get_cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def encode_pcm(samples):
    return np.rint(32767 * samples.clip(-1, 1)).astype("<i2").tobytes()


def concatenate_sentences(data_directory, seconds, seed):
    """Concatenate EMO-DB sentences with gaps of 0.7 to 1.5 s. Return the samples and the sentences' end times."""
    rng, clips, end_times, elapsed = np.random.default_rng(seed), [], [], 0
    for file in sample_recordings(data_directory / "emodb", "*.wav", 200, seed):
        gap = rng.uniform(0.7, 1.5) if clips else rng.uniform(0, 4)
        clips.append(np.pad(trim_silence(load_audio(file)), (int(gap * SAMPLING_RATE), 0)))
        elapsed += len(clips[-1]) / SAMPLING_RATE
        end_times.append(elapsed)
        if elapsed > seconds:
            break
    return np.concatenate([*clips, np.zeros(2 * SAMPLING_RATE, np.float32)]), np.array(end_times)


def benchmark_agreement(options):
    print_header("recordings", "offline segments", "streamed segments", "same times", "same times and label")
    model, spontaneous_directory = emovote.load(), options.data / "ordinary"
    signals_by_name = {
        "AMI meetings": [load_audio(file) for file in sorted((spontaneous_directory / "ami").glob("*.opus"))],
        "FLEURS": [load_audio(file) for file in sample_recordings(spontaneous_directory / "fleurs", "*.opus", 40)],
        "EMO-DB, joined": [concatenate_sentences(options.data, 300, 0)[0]],
    }
    for name, signals in signals_by_name.items():
        offline_labels, streamed_labels = {}, {}
        for index, samples in enumerate(signals):
            session = model.listen(SAMPLING_RATE)
            streamed_labels |= {
                (index, *prediction.times): prediction.label for prediction in session.feed(samples) + session.close()
            }
            timeline = model.predict((samples, SAMPLING_RATE), timeline=True)
            offline_labels |= {(index, *prediction.times): prediction.label for prediction in timeline}
        print_row(
            name,
            len(offline_labels),
            len(streamed_labels),
            len(offline_labels.keys() & streamed_labels.keys()),
            len(offline_labels.items() & streamed_labels.items()),
        )


def send_in_real_time(socket, samples, start_time):
    """Send `samples` in real time: each chunk is sent when a microphone would have finished recording it."""
    for offset in range(0, len(samples), CHUNK_SAMPLES):
        time.sleep(max(start_time + (offset + CHUNK_SAMPLES) / SAMPLING_RATE - time.perf_counter(), 0))
        socket.send(encode_pcm(samples[offset : offset + CHUNK_SAMPLES]))
    socket.send("end")


def measure_latencies(address, samples, end_times):
    """Return the latency in seconds of the prediction for each sentence's last segment, or NaN if there is none."""
    latencies = np.full(len(end_times), np.nan)
    with connect(f"ws://{address}/v1/stream?sampling_rate={SAMPLING_RATE}") as socket, ThreadPoolExecutor(1) as sender:
        socket.recv()
        start_time = time.perf_counter()
        sender.submit(send_in_real_time, socket, samples, start_time)
        for message in map(json.loads, socket):
            if message["type"] == "answer":
                sentence_index = np.searchsorted(end_times, message["row"]["end"] - 0.6)
                latencies[sentence_index] = time.perf_counter() - start_time - end_times[sentence_index]
    return latencies


def benchmark_streaming(options):
    print_header(
        "streams", "sentences", "without prediction", "median s", "95% s", "longest s", "within 1 s", "server's cores"
    )
    with run_server() as (process, address):
        for stream_count in options.streams:
            signals = [concatenate_sentences(options.data, options.seconds, seed) for seed in range(stream_count)]
            cpu_seconds_before, start_time = get_cpu_seconds(process), time.perf_counter()
            with ThreadPoolExecutor(stream_count) as clients:
                latencies = np.concatenate(
                    list(clients.map(lambda signal: measure_latencies(address, *signal), signals))
                )
            cores = (get_cpu_seconds(process) - cpu_seconds_before) / (time.perf_counter() - start_time)
            times = [f"{seconds:.2f}" for seconds in np.nanpercentile(latencies, [50, 95, 100])]
            print_row(
                stream_count,
                len(latencies),
                np.isnan(latencies).sum(),
                *times,
                f"{np.mean(latencies <= 1):.1%}",
                f"{cores:.2f}",
            )


def post_files(address, files):
    """Post each file and yield the response status. Wait for `Retry-After` seconds after a 503."""
    connection = http.client.HTTPConnection(address)
    for file in files:
        connection.request("POST", "/v1/predict", file.read_bytes())
        response = connection.getresponse()
        response.read()
        yield response.status
        time.sleep(float(response.getheader("Retry-After", 0)))


def time_workload(process, workload):
    cpu_seconds_before, start_time = get_cpu_seconds(process), time.perf_counter()
    workload()
    return time.perf_counter() - start_time, get_cpu_seconds(process) - cpu_seconds_before


def benchmark_http(options):
    print_header("RAVDESS recordings", "per second", "relative to the library", "CPU ms per recording")
    files = sample_recordings(options.data / "ravdess", "*.flac", options.clips)
    emovote.load().predict(files[:100])  # Warm up the encoder and the workers.
    library_rate = 0
    for jobs in (1, None):
        seconds, cpu = time_workload(psutil.Process(), partial(emovote.load(jobs=jobs).predict, files))
        library_rate = max(library_rate, len(files) / seconds)
        print_row(
            f"library, jobs={jobs}", f"{len(files) / seconds:.1f}", "", f"{1000 * cpu / len(files):.0f}" if jobs else ""
        )
    with run_server() as (process, address), ThreadPoolExecutor(4) as clients:
        requests_by_client = [post_files(address, files[offset::4]) for offset in range(4)]
        statuses = Counter()
        seconds, cpu = time_workload(
            process, lambda: statuses.update(np.concatenate(list(clients.map(list, requests_by_client))))
        )
    assert statuses == {200: len(files)}, statuses
    rate = len(files) / seconds
    print_row("HTTP, 4 clients", f"{rate:.1f}", f"{rate / library_rate:.0%}", f"{1000 * cpu / len(files):.0f}")


def benchmark_load(options):
    print_header("clients", "seconds", "responses by status", "MB after each quarter")
    files = sample_recordings(options.data / "ravdess", "*.flac", 640)

    def iter_files_until(deadline, offset):
        for file in cycle(files[offset::32]):
            if time.perf_counter() > deadline:
                return
            yield file

    with run_server() as (process, address), ThreadPoolExecutor(32) as clients:
        deadline = time.perf_counter() + options.seconds
        responses = clients.map(list, [post_files(address, iter_files_until(deadline, offset)) for offset in range(32)])
        sizes = []
        for _ in range(4):
            time.sleep(options.seconds / 4)
            sizes.append(get_rss_megabytes(process))
        print_row(32, options.seconds, dict(Counter(np.concatenate(list(responses)).tolist())), sizes)


def benchmark_memory(options):
    """Stream `options.hours` of audio, in which each minute has 10 s of speech followed by low-level noise."""
    print_header("hours of audio", "MB")
    noise = np.random.default_rng(0).normal(0, 1e-3, 60 * SAMPLING_RATE)
    minutes = cycle(
        [encode_pcm(np.r_[concatenate_sentences(options.data, 10, seed)[0], noise][: len(noise)]) for seed in range(30)]
    )
    wav_format = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLING_RATE, 2 * SAMPLING_RATE, 2, 16)
    command, minute_count = (
        [*EMOVOTE, "predict", "-", "--timeline", "--model", options.model],
        round(60 * options.hours),
    )
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        process.stdin.write(b"RIFF\xff\xff\xff\xffWAVEfmt " + wav_format + b"data\xff\xff\xff\xff")
        for minute in range(1, minute_count + 1):
            process.stdin.write(next(minutes))
            if minute % max(minute_count // 8, 1) == 0:
                print_row(f"{minute / 60:.2f}", get_rss_megabytes(process))


BENCHMARKS = {
    "agreement": benchmark_agreement,
    "streaming": benchmark_streaming,
    "http": benchmark_http,
    "load": benchmark_load,
    "memory": benchmark_memory,
}


def main(argv=None):
    parser = build_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 12])
    parser.add_argument("--seconds", type=float, default=60, help="duration of the streaming and load benchmarks")
    parser.add_argument("--clips", type=int, default=300, help="number of recordings in the http benchmark")
    parser.add_argument("--hours", type=float, default=24)
    parser.add_argument("--model", default="built-in", help="model of the memory benchmark; a smaller one is faster")
    options = parser.parse_args(argv)
    for name in options.only:
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
