"""Predict audio as it arrives. The stages are those of a file, but they are fed chunks and retain no past audio."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from emovote.audio.clip import BLOCK_SAMPLES, SAMPLING_RATE, AudioReader, Clip, Format, validate_format
from emovote.audio.decoding import measure_finite_peak, translate_audio_errors
from emovote.audio.io.chunks import ChunkDecoder, StreamingConverter
from emovote.audio.segmentation.detector import SegmentDetector, StreamingChannelSelector
from emovote.audio.segmentation.reader import NO_SPEECH, SignalStatistics
from emovote.audio.segmentation.segmenter import LowLatencySegmentation
from emovote.audio.segmentation.segments import RecordingInfo, SpeechSegment
from emovote.core.errors import AudioError, EmovoteError, Rejection
from emovote.corpus.records import Utterance
from emovote.inference.aggregation import Aggregator, list_rejections
from emovote.inference.prediction import Prediction
from emovote.inference.predictor import Predictor, SegmentPrediction
from emovote.inference.windows import WindowResampler
from emovote.pipeline.extraction import Extraction, RecordingResults


class StreamingPredictor:
    """Take float32 chunks of shape (sample_count, channel_count), and predict each segment as it ends."""

    def __init__(self, predictor: Predictor, utterance: Utterance) -> None:
        if utterance.is_conversation:
            raise EmovoteError('`channel="all"` and `turns` need a whole recording. For a stream, select one channel.')
        if predictor.normalizes_speakers:
            raise EmovoteError(
                "This model normalizes each speaker by all of their speech, so it cannot predict a stream. "
                "Train one without speaker_normalization."
            )
        self.utterance, self.format = utterance, Format()
        self._predictor = predictor
        self._decoder = StreamingConverter(utterance.channel, self.format)
        self._segmentation = LowLatencySegmentation(**asdict(predictor.extraction.segmentation))
        self._detector = SegmentDetector(self._segmentation, self.format)
        self._selector: StreamingChannelSelector | None = None
        self._statistics = SignalStatistics()
        self._has_speech = False
        self._read_refusal: Rejection | None = None

    @property
    def seconds(self) -> float:
        return self._statistics.seconds

    @property
    def earliest_open_seconds(self) -> float:
        """No later segment starts before this time."""
        return (self._selector or self._detector).earliest_open_seconds

    @property
    def info(self) -> RecordingInfo:
        """The metadata of the audio so far, without a list of segments."""
        return RecordingInfo(self.seconds, self.format, refusal=self._read_refusal or self._find_rejection())

    def feed(self, samples: np.ndarray, sampling_rate: int) -> list[SegmentPrediction]:
        return self._predict_segments(self._detect_segments(self._decoder.feed(samples, sampling_rate)))

    def close(self) -> list[SegmentPrediction]:
        segments = self._detect_segments(self._decoder.close())
        return self._predict_segments(segments + (self._selector or self._detector).close())

    def predict_reader(self, reader: AudioReader) -> RecordingResults[SegmentPrediction]:
        """Predict a pipe without waiting for a batch."""
        return RecordingResults(self.utterance, self._iter_predictions(reader), lambda: self.info)

    def _iter_predictions(self, reader: AudioReader) -> Iterator[SegmentPrediction]:
        try:
            with translate_audio_errors(reader.name):
                for _, samples, sampling_rate in reader.iter_blocks(self.utterance.clip, self.format):
                    measure_finite_peak(samples)
                    yield from self.feed(samples, sampling_rate)
        except AudioError as error:
            self._read_refusal = error.refusal
        else:
            yield from self.close()

    def _find_rejection(self) -> Rejection | None:
        if self._has_speech:
            return None
        try:
            self._statistics.validate_signal(Clip(""))
        except AudioError as error:
            return error.refusal
        return NO_SPEECH

    def _detect_segments(self, blocks: Iterable[np.ndarray]) -> list[SpeechSegment]:
        """Each block has the downmix as its first row, and then any separate channels."""
        segments = []
        for signals in blocks:
            self._statistics.update(signals[0])
            if len(signals) > 1 and not self._selector:
                self._selector = StreamingChannelSelector(self._segmentation, self.format, len(signals) - 1)
            segments += self._selector.feed(signals) if self._selector else self._detector.feed(signals[0])
        return segments

    def _predict_segments(self, segments: Sequence[SpeechSegment]) -> list[SegmentPrediction]:
        self._has_speech |= bool(segments)
        extraction = self._predictor.extraction
        batch = [variant for segment in segments for variant in extraction.create_variants(segment, self.utterance)]
        extraction.extract_batch(batch)
        return list(map(self._predictor.predict_segment, batch))


class StreamingSession:
    """A live audio stream, which `Model.listen` creates. Use it from one thread at a time."""

    def __init__(
        self,
        predictor: StreamingPredictor,
        aggregator: Aggregator,
        sampling_rate: int,
        channels: int | None,
        encoding: str,
        window_seconds: float | None = None,
    ) -> None:
        validate_format(sampling_rate, channels or 1)
        if channels is not None and channels < 1:
            raise EmovoteError(f"`channels` must be 1 or more; got {channels}.")
        predictor.format.sampling_rate, predictor.format.channels = int(sampling_rate), channels or 0
        self._predictor, self._aggregator = predictor, aggregator
        self._chunk_parser = ChunkDecoder(encoding, predictor.format)
        self._corrector = aggregator.create_corrector(predictor.utterance)
        self._is_closed = False
        formatters = aggregator.formatters.values()
        self._resampler = WindowResampler(predictor.utterance, window_seconds, formatters) if window_seconds else None

    @property
    def seconds(self) -> float:
        """The duration of the audio that has been fed."""
        return self._predictor.seconds

    def feed(self, samples: Any) -> list[Prediction]:
        """Process the next chunk.

        Parameters
        ----------
        samples : bytes or ndarray of shape (sample_count,) or (sample_count, channel_count)
            A chunk of any length.

        Returns
        -------
        list of Prediction
            One for each segment, or with `window` each window, that has ended since the last call.
        """
        if self._is_closed:
            raise EmovoteError("This streaming session is closed. Call Model.listen to start another.")
        chunk, sampling_rate, segments = self._chunk_parser.read(samples), self._predictor.format.sampling_rate, []
        for start in range(0, len(chunk), BLOCK_SAMPLES):
            segments += self._predictor.feed(chunk[start : start + BLOCK_SAMPLES], sampling_rate)
        predictions = self._format_segments(segments)
        if not self._resampler:
            return predictions
        self._resampler.add_rows(predictions)
        return list(self._resampler.iter_complete_windows(self._predictor.earliest_open_seconds))

    def close(self) -> list[Prediction]:
        """End the stream.

        Returns
        -------
        list of Prediction
            The remaining segments. A stream without any speech gets one rejection, like a file.
        """
        if self._is_closed:
            return []
        self._is_closed = True
        predictions = self._format_segments(self._predictor.close())
        predictions += list_rejections(self._predictor.utterance, self._predictor.info)
        if not self._resampler:
            return predictions
        self._resampler.add_rows(predictions)
        return list(self._resampler.iter_remaining_windows(self.seconds))

    def _format_segments(self, segments: Iterable[SegmentPrediction]) -> list[Prediction]:
        corrected = map(self._corrector.correct_next, segments)
        return [self._aggregator.format_segment(self._predictor.utterance, segment) for segment in corrected]


def warm_up_extractors(extraction: Extraction) -> None:
    """Extract a short sawtooth, so that the first real segment does not wait for networks to load."""
    sawtooth = np.resize(np.linspace(-0.1, 0.1, 100, dtype=np.float32), SAMPLING_RATE // 4)
    # An extractor that receives segments may look up the utterance, and the sawtooth has none.
    extractors = tuple(extractor for extractor in extraction.extractors if not extractor.receives_segments)
    batch = extraction.create_variants(SpeechSegment.from_samples(0.0, sawtooth), Utterance("", ""))
    replace(extraction, extractors=extractors).extract_batch(batch)
