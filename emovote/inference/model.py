"""A trained model, and its methods for predicting files and streams."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emovote.audio.io.pipes import Pipe
from emovote.audio.segmentation.channel_separation import has_separate_channels
from emovote.audio.segmentation.segments import TELEPHONE_BANDWIDTH_HZ, SegmentInfo
from emovote.core.display import DisplayMixin, Records
from emovote.core.errors import EmovoteError
from emovote.core.options import create_options
from emovote.core.text import format_count, format_list
from emovote.corpus.inputs import assign_speaker_tracks, list_utterances
from emovote.corpus.records import DEFAULT_CORPUS_OPTIONS, CorpusOptions, Utterance
from emovote.inference.aggregation import Aggregator
from emovote.inference.baseline.correction import BaselineEstimator
from emovote.inference.baseline.parameters import BaselineParameters
from emovote.inference.baseline.reference import Reference, ReferenceScores, resolve_baseline
from emovote.inference.formatting import (
    OutputFormatter,
    PositionFormatter,
    RegressionFormatter,
    RowFormatter,
    list_metadata_columns,
    make_formatter,
)
from emovote.inference.options import AUTO_BASELINE, NO_BASELINE, BaselineSource, PredictionOptions, PriorSource
from emovote.inference.prediction import Prediction
from emovote.inference.predictor import MAIN_HEAD, POSITION_HEAD, Predictor, log_recording_warnings
from emovote.inference.prior import Prior, make_prior
from emovote.inference.serialization.model_file import StoredModel, write_model
from emovote.inference.windows import resample_timeline
from emovote.pipeline.extraction import RecordingResults
from emovote.pipeline.resources import Resources
from emovote.recipes.loading import load_recipe

if TYPE_CHECKING:  # predicting a file does not import the streaming modules
    from emovote.inference.streaming import StreamingPredictor, StreamingSession


def resolve_inputs(
    inputs: Any, options: PredictionOptions, corpus_options: CorpusOptions = DEFAULT_CORPUS_OPTIONS
) -> list[Utterance]:
    """List the utterances of `inputs`, with the channel, the audio track and the speaker turns of `options`."""
    # With turns, `speaker` names a column of the turns' table.
    input_options = corpus_options if options.turns is None else replace(corpus_options, speaker=None)
    utterances = list_utterances(inputs, sampling_rate=options.sampling_rate, corpus_options=input_options)
    return assign_speaker_tracks(
        utterances, channel=options.channel, track=options.track, turns=options.turns, corpus_options=corpus_options
    )


def with_resolved_baseline(options: PredictionOptions, utterances: Sequence[Utterance]) -> PredictionOptions:
    """List the recordings that `options.baseline` names, so that later steps do not read its table again."""
    return replace(options, baseline=resolve_baseline(options.baseline, utterances, options.sampling_rate))


class Model(DisplayMixin):
    """A trained model. Open one with `emovote.load`, or create one with `emovote.train`.

    Attributes
    ----------
    card : dict
        A summary of the training.
    path : Path or None
        The model's file.
    """

    def __init__(
        self,
        stored: StoredModel,
        resources: Resources,
        path: Path | None = None,
        extra_heads: Mapping[str, StoredModel] | None = None,
    ) -> None:
        self.stored, self.fitted, self.card, self.path = stored, stored.fitted, stored.card, path
        self._extra_heads = dict(extra_heads or {})
        self.resources = replace(resources, scheduler=None)
        self._is_warm = False

    @property
    def name(self) -> str:
        return self.path.name.removesuffix(".emovote") if self.path else self.fitted.recipe.name

    @property
    def classes(self) -> list[str]:
        return self.fitted.classes

    @property
    def voters(self) -> list[str]:
        return list(self.fitted.voters)

    @property
    def heads(self) -> dict[str, StoredModel]:
        """The heads by name. The main head is first, and determines the segmentation, the label and the votes."""
        return {MAIN_HEAD: self.stored, **self._extra_heads}

    def resolve_prior(self, prior: PriorSource | None = None, classes: Sequence[str] | None = None) -> Prior:
        """Resolve the options `prior` and `classes` of `stream`. The default is the model's own prior."""
        self.fitted.task.require_classification("`prior`")
        return make_prior(self.classes, self.stored.prior, prior, classes)

    def with_resources(self, resources: Resources) -> "Model":
        return Model(self.stored, resources, self.path, self._extra_heads)

    def with_head(self, name: str, model: "Model") -> "Model":
        """Return a copy that also predicts the targets of the regression `model`, from the same extraction."""
        head = model.fitted
        formatters = self._make_formatters(PredictionOptions())
        existing_names = {*formatters, *(output for formatter in formatters.values() for output in formatter.names)}
        if not isinstance(make_formatter(model.stored, PredictionOptions()), RegressionFormatter):
            raise EmovoteError(f"The head '{name}' must be a regression model; {model.name} predicts classes.")
        if name in (*self.heads, POSITION_HEAD) or existing_names & set(head.task.names):
            raise EmovoteError(f"The head '{name}' must have a name and targets that {self.name} does not have yet.")
        probes = (SegmentInfo(0, 1), SegmentInfo(0, 1, bandwidth=TELEPHONE_BANDWIDTH_HZ))
        has_same_bands = all(
            head.variant_selector.select_variants(info) == self.fitted.variant_selector.select_variants(info)
            for info in probes
        )
        if head.recipe.segmentation != self.fitted.recipe.segmentation or not has_same_bands:
            raise EmovoteError(f"The head '{name}' must have the segmenter settings and bandwidths of {self.name}.")
        return Model(self.stored, self.resources, None, {**self._extra_heads, name: model.stored})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path`, replacing any existing file."""
        if self._extra_heads:
            raise EmovoteError(f"{path}: a model file stores one head, and this model has {len(self.heads)}.")
        write_model(Path(path), self.stored)

    def predict(self, inputs: Any, **options: Any) -> list[Prediction]:
        """Return the predictions of `stream` as a list. The parameters are the same."""
        return list(self.stream(inputs, **options))

    def stream(
        self,
        inputs: Any,
        *,
        sampling_rate: int | None = None,
        timeline: bool = False,
        window: float | None = None,
        channel: int | str | None = None,
        turns: Any = None,
        track: int | None = None,
        pause: float | None = None,
        classes: Sequence[str] | None = None,
        prior: PriorSource | None = None,
        baseline: BaselineSource = AUTO_BASELINE,
        min_confidence: float = 0.0,
    ) -> Iterator[Prediction]:
        """Yield predictions in input order, as they are ready.

        Parameters
        ----------
        inputs : one input or an iterable of inputs
            Audio files, directories, tables, bytes, arrays, or `(samples, sampling_rate)` pairs.
        sampling_rate : int, optional
            The rate of bare arrays, in Hz.
        timeline : bool
            Predict each speech segment instead of each recording. Channels that have different speakers are segmented
            separately, and each prediction then has its `channel`.
        window : float, optional
            Resample the timeline to windows of this many seconds, with one prediction per window and speaker track.
            A window without speech has no label, probabilities or values.
        channel : int or "all", optional
            One channel, from 1, or each channel separately.
        turns : path, DataFrame or list of (start, end, speaker), optional
            Speaker turns, by which each speaker is predicted separately. A path is a file or a directory.
        track : int, optional
            The audio track, from 1.
        pause : float, optional
            A gap of more than this many seconds ends a segment.
        classes : sequence of str, optional
            Predict only these classes.
        prior : "equal", str or mapping, optional
            The prior probabilities by class, as in "neutral=0.7". The default is the model's own.
        baseline : "auto", "none", or inputs
            The speaker baseline. "auto" estimates it from each speaker's segments in a recording, if the prior is
            mostly neutral. Inputs, such as a path, are known neutral speech; a table's `speaker` column is matched
            to the speakers of `inputs` or `turns`.
        min_confidence : float
            A prediction with a lower probability gets the label "unsure".

        Returns
        -------
        iterator of Prediction
        """
        options = create_options(PredictionOptions, locals())
        return chain.from_iterable(self.predict_recordings(resolve_inputs(inputs, options), options))

    def summary(
        self,
        inputs: Any,
        *,
        sampling_rate: int | None = None,
        channel: int | str | None = None,
        turns: Any = None,
        track: int | None = None,
        pause: float | None = None,
        classes: Sequence[str] | None = None,
        prior: PriorSource | None = None,
        baseline: BaselineSource = AUTO_BASELINE,
        min_confidence: float = 0.0,
    ) -> list[dict[str, Any]]:
        """Summarize the timelines of `inputs`. The parameters are those of `stream`.

        Returns
        -------
        list of dict
            One row per recording and speaker track, with its talk time and its strongest moments.
        """
        from emovote.inference.timelines import build_timelines, summarize_timelines

        options = replace(create_options(PredictionOptions, locals()), timeline=True)
        utterances = resolve_inputs(inputs, options)
        options = with_resolved_baseline(options, utterances)
        predictions: list[Prediction] = []
        durations = []
        for recording in self.predict_recordings(utterances, options):
            predictions += recording
            durations.append(recording.info.seconds)
        timelines = build_timelines(utterances, durations, predictions)
        return summarize_timelines(timelines.values(), self.make_columns(utterances, options))

    def listen(
        self,
        sampling_rate: int,
        *,
        channels: int | None = None,
        encoding: str = "int16",
        channel: int | None = None,
        window: float | None = None,
        pause: float | None = None,
        classes: Sequence[str] | None = None,
        prior: PriorSource | None = None,
        baseline: BaselineSource = AUTO_BASELINE,
        min_confidence: float = 0.0,
    ) -> "StreamingSession":
        """Start predicting a live audio stream.

        Parameters
        ----------
        sampling_rate : int
            In Hz.
        channels : int, optional
            The number of interleaved channels in chunks of bytes.
        encoding : str
            The sample format of chunks of bytes.
        channel, window, pause, classes, prior, baseline, min_confidence
            As for `stream`. An estimated baseline uses only the segments so far.

        Returns
        -------
        StreamingSession
            Its `feed(samples)` and `close()` each return the predictions that are ready.
        """
        from emovote.inference.streaming import StreamingSession

        options = create_options(PredictionOptions, locals())
        (utterance,) = resolve_inputs(Utterance("live", "live"), options)
        aggregator = self.make_aggregator([utterance], options)
        predictor = self._start_stream(utterance, options)
        return StreamingSession(predictor, aggregator, sampling_rate, channels, encoding, options.window)

    def predict_recordings(
        self, utterances: Sequence[Utterance], options: PredictionOptions
    ) -> Iterator[RecordingResults[Prediction]]:
        """Yield the predictions of each of the `utterances` from `resolve_inputs`. Invalid `options` raise at once."""
        aggregator = self.make_aggregator(utterances, options)
        iter_timeline = aggregator.iter_timeline
        if len(utterances) == 1 and isinstance(utterances[0].audio, Pipe):
            recordings = iter([self._start_stream(utterances[0], options).predict_reader(utterances[0].audio)])
            iter_timeline = partial(aggregator.iter_timeline, is_stream=True)
        else:
            recordings = self._make_predictor(options.pause).predict_recordings(utterances)
        aggregate = iter_timeline if options.timeline else aggregator.iter_track_predictions
        results = (recording.with_items(aggregate(recording)) for recording in log_recording_warnings(recordings))
        return (resample_timeline(recording, options.window, aggregator.formatters.values()) for recording in results)

    def make_aggregator(self, utterances: Sequence[Utterance], options: PredictionOptions) -> Aggregator:
        """Validate `options` for `utterances`, and predict the neutral speech that `options.baseline` may name."""
        options = with_resolved_baseline(options, utterances)
        return Aggregator(self._make_formatters(options), self._make_baseline_estimator(options))

    def make_columns(self, utterances: Sequence[Utterance], options: PredictionOptions) -> RowFormatter:
        """Return the columns of the rows that `predict_recordings` gives for the same arguments.

        For a timeline, audio is read until an utterance is found whose channels have different speakers.
        """
        formatter, *extra_formatters = self._make_formatters(with_resolved_baseline(options, utterances)).values()
        has_channels = options.channel is not None or (options.timeline and any(map(_has_channel_rows, utterances)))
        metadata_columns = list_metadata_columns(utterances, has_channels=has_channels)
        return RowFormatter(formatter, formatter.voters if options.votes else [], metadata_columns, extra_formatters)

    def warm_up(self) -> None:
        """Load what the first prediction would otherwise wait for, such as an encoder."""
        from emovote.inference.streaming import warm_up_extractors

        if not self._is_warm:
            warm_up_extractors(self._make_predictor().extraction)
            self._is_warm = True

    def _make_predictor(self, pause: float | None = None) -> Predictor:
        recipe = self.fitted.recipe if pause is None else load_recipe(self.fitted.recipe, {"segmenter.pause": pause})
        heads = {name: head.fitted for name, head in self.heads.items()}
        return Predictor.from_heads(heads, recipe.segmentation, self.resources)

    def _make_formatters(self, options: PredictionOptions) -> dict[str, OutputFormatter]:
        """The class options apply to the main head, since further heads give values."""
        formatters = {MAIN_HEAD: make_formatter(self.stored, options)}
        if self.stored.class_positions:
            formatters[POSITION_HEAD] = PositionFormatter(self.stored, options)
        return formatters | {
            name: make_formatter(head, PredictionOptions()) for name, head in self._extra_heads.items()
        }

    def _make_baseline_estimator(self, options: PredictionOptions) -> BaselineEstimator | None:
        neutral_index, reference = self.stored.neutral_index, options.baseline
        is_reference = isinstance(reference, Reference)
        if is_reference and neutral_index is None:
            self.fitted.task.require_classification("`baseline`")
            raise EmovoteError(
                f"`baseline` needs a model with a neutral class; {self.name} has {format_list(self.classes)}."
            )
        if neutral_index is None or reference == NO_BASELINE:
            return None
        parameters = self.stored.baseline_parameters or BaselineParameters.create_default(
            len(self.classes), neutral_index
        )
        scores = ReferenceScores.predict(reference, self._make_predictor(options.pause)) if is_reference else None
        estimator = BaselineEstimator(parameters, self.resolve_prior(options.prior, options.classes), scores)
        return estimator if is_reference or estimator.is_automatic else None

    def _start_stream(self, utterance: Utterance, options: PredictionOptions) -> "StreamingPredictor":
        from emovote.inference.streaming import StreamingPredictor

        predictor = StreamingPredictor(self._make_predictor(options.pause), utterance)
        self.warm_up()
        return predictor

    def _format_headline(self) -> str:
        task, score = self.fitted.task, self.card.get("cross_validation")
        headline = f"{self.name}, with {format_count(len(self.voters), 'voter')} for {format_list(task.names)}"
        if not score:
            return headline
        return f"{headline}; cross-validated {task.score_name} {task.format_score(score[task.score_key])}"

    def _build_tables(self) -> dict[str, Records]:
        outputs = make_formatter(self.stored, PredictionOptions()).list_records()
        return {"answers": outputs, "voters": [{"voter": name} for name in self.voters]}


def _has_channel_rows(utterance: Utterance) -> bool:
    """Return whether the timeline of an utterance without speaker tracks may be split by channel."""
    if utterance.is_conversation:
        return False
    if isinstance(utterance.audio, Pipe):
        return utterance.channel is None and utterance.audio.probe_separate_channels(utterance.clip)
    return has_separate_channels(utterance.clip)
