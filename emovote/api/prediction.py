"""Loading a model, and predicting the emotion in new audio."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from emovote.api.arguments import parse_corpus_options
from emovote.api.options import INPUT_OPTIONS, PREDICTION_OPTIONS, ExperimentOptions, PathLike, add_option_docs
from emovote.core.errors import EmovoteError
from emovote.core.options import create_options, get_option_specs, select_options
from emovote.core.storage.files import create_temporary_file, is_in_memory, read_content
from emovote.core.storage.output_paths import reject_empty_paths
from emovote.corpus.records import InputOptions
from emovote.inference.formatting import RowFormatter
from emovote.inference.model import Model, resolve_inputs, with_resolved_baseline
from emovote.inference.options import AUTO_BASELINE, BaselineSource, PredictionOptions, PriorSource
from emovote.inference.prediction import Prediction
from emovote.inference.serialization.model_file import (
    BUILT_IN_MODEL_NAME,
    StoredModel,
    get_built_in_model_path,
    read_model,
)
from emovote.pipeline.resources import open_resources

if TYPE_CHECKING:
    from emovote.corpus.turns.matching import TurnSource

log = logging.getLogger(__name__)


@add_option_docs(get_option_specs(ExperimentOptions, "jobs", "device"))
def load(
    path: PathLike | bytes | BinaryIO | None = None,
    *,
    encoders: Sequence[PathLike] = (),
    jobs: int | None = None,
    device: str = "auto",
) -> Model:
    """Load a model. This runs no code from the file.

    Parameters
    ----------
    path : path, bytes or binary file, optional
        A model file or its content. None or "built-in" selects the built-in model.
    encoders : sequence of paths
        Directories with local copies of the encoders that the model names.

    Returns
    -------
    Model
        The model, ready to predict.
    """
    reject_empty_paths(model=path, encoders=encoders)
    if is_in_memory(path):
        with create_temporary_file(read_content(path), "model") as temporary_path:
            model = load(temporary_path, encoders=encoders, jobs=jobs, device=device)
        model.path = None
        return model
    file = Path(cast(PathLike, path)) if path else get_built_in_model_path()
    if file == Path(BUILT_IN_MODEL_NAME) and not file.is_file():
        file = get_built_in_model_path()
    with open_resources(jobs, device) as resources:
        stored = read_model(file, device)
    for directory in encoders:
        stored = _replace_encoder(stored, str(directory))
    return Model(stored, resources, file)


def resolve_model(model: Model | PathLike | None, jobs: int | None, device: str) -> Model:
    """Load `model` unless it is already a `Model`."""
    return model if isinstance(model, Model) else load(model, jobs=jobs, device=device)


@add_option_docs(PREDICTION_OPTIONS | get_option_specs(ExperimentOptions, "overwrite") | INPUT_OPTIONS)
def predict(
    inputs: Any,
    out: PathLike | None = None,
    *,
    model: Model | PathLike | None = None,
    summary: PathLike | None = None,
    report: PathLike | None = None,
    textgrid: PathLike | None = None,
    audacity: PathLike | None = None,
    plot: PathLike | None = None,
    resume: bool = False,
    on_start: Callable[[RowFormatter], None] | None = None,
    on_result: Callable[[Prediction], None] | None = None,
    collect: bool = True,
    jobs: int | None = None,
    device: str | None = None,
    sampling_rate: int | None = None,
    channel: int | str | None = None,
    turns: "TurnSource" = None,
    track: int | None = None,
    timeline: bool = False,
    window: float | None = None,
    pause: float | None = None,
    classes: str | Sequence[str] | None = None,
    prior: PriorSource | None = None,
    baseline: BaselineSource = AUTO_BASELINE,
    min_confidence: float = 0.0,
    votes: bool = False,
    overwrite: bool = False,
    speaker: str | None = None,
    pattern: str | None = None,
    file_column: str | None = None,
    audio: PathLike | None = None,
    exclude: str | Sequence[str] | None = None,
    ignore_columns: str | Sequence[str] | None = None,
    table: str | Sequence[str] | None = None,
    tier: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    first_channel: int | None = None,
) -> list[Prediction]:
    """Predict the emotion of each recording, or of each speech segment.

    `summary`, `report`, `textgrid`, `audacity` and `plot` imply `timeline=True`. They show the segments, even if the
    rows are those of `window`.

    Parameters
    ----------
    inputs : path, DataFrame, bytes, array, (array, int) or a list of them
        Audio files, directories, tables, a file's content, samples at `sampling_rate`, or samples with their rate.
    out : path, optional
        A .csv or .jsonl file for the rows.
    model : Model or path, optional
        The model. By default, the built-in one.
    summary : path, optional
        A .csv or .jsonl file with one row per recording and speaker.
    report : path, optional
        An .html page of the timelines.
    textgrid : path, optional
        A Praat TextGrid for one recording, or a directory for any number.
    audacity : path, optional
        An Audacity label file for one recording, or a directory for any number.
    plot : path, optional
        A .png, .svg or .pdf file for one recording, or a directory for any number.
    resume : bool
        Finish an interrupted call that had the same arguments. Its predictions are part of the result, and
        `on_result` receives them too. If that call had finished and `collect` is False, nothing is done.
    on_start : callable, optional
        Receives the columns of the rows, before the first prediction.
    on_result : callable, optional
        Receives each prediction as soon as it is ready.
    collect : bool
        If False, the result is empty, so that memory use stays constant.
    jobs : int, optional
        As for `load`. By default, a `Model` keeps its own.
    device : str, optional
        As for `load`. A `Model` accepts only the device with which it was loaded.

    Returns
    -------
    list of Prediction
        The predictions, in the order of the inputs. A rejected recording has one with a `refusal`.
    """
    arguments = dict(locals())
    timeline_paths = {"summary": summary, "report": report, "textgrid": textgrid, "audacity": audacity, "plot": plot}
    reject_empty_paths(inputs=inputs, model=model, turns=turns, out=out, **timeline_paths)
    options = create_options(PredictionOptions, arguments | {"timeline": timeline or any(timeline_paths.values())})
    utterances = resolve_inputs(inputs, options, parse_corpus_options(select_options(InputOptions, arguments)))
    options = with_resolved_baseline(options, utterances)
    model = _configure_model(model, jobs, device)
    if not (out or any(timeline_paths.values())):
        if resume:
            raise EmovoteError("`resume` needs the output file of the interrupted batch, such as `out`.")
        predictions: Iterator[Prediction] = chain.from_iterable(model.predict_recordings(utterances, options))
        return _deliver_predictions(model.make_columns(utterances, options), predictions, on_start, on_result, collect)

    from emovote.api.batch import Batch

    batch = Batch(model, utterances, inputs, options, out, timeline_paths)
    with batch.lock_outputs(overwrite=overwrite, resume=resume):
        if resume and not collect and batch.is_complete():
            log.info("This batch is already complete.")
            batch.remove_journal()
            return []
        recordings = batch.predict_recordings()
        columns = model.make_columns(utterances, options)
        with batch.record_predictions(columns):
            predictions = batch.stream_rows(recordings, columns)
            results = _deliver_predictions(columns, predictions, on_start, on_result, collect)
            batch.publish_outputs(columns)
    return results


def _deliver_predictions(
    columns: RowFormatter,
    predictions: Iterable[Prediction],
    on_start: Callable[[RowFormatter], None] | None,
    on_result: Callable[[Prediction], None] | None,
    collect: bool,
) -> list[Prediction]:
    if on_start:
        on_start(columns)
    results = []
    for prediction in predictions:
        if collect:
            results.append(prediction)
        if on_result:
            on_result(prediction)
    return results


def _configure_model(model: Model | PathLike | None, jobs: int | None, device: str | None) -> Model:
    """Load `model`, or apply `jobs` to one that is already loaded."""
    if not isinstance(model, Model):
        return load(model, jobs=jobs, device=device or "auto")
    if device not in (None, model.resources.device):
        raise EmovoteError(
            f"`device` is '{device}', but the model was opened with device='{model.resources.device}'. "
            "Pass the device to emovote.load, or pass the model's path."
        )
    if jobs is None:
        return model
    with open_resources(jobs, model.resources.device) as resources:
        return model.with_resources(resources)


def _replace_encoder(stored: StoredModel, directory: str) -> StoredModel:
    from emovote.features.encoders.registry import find_checkpoint

    checksum, recipe = find_checkpoint(directory).checksum, stored.fitted.recipe
    keys = [f"features.{step.key}.model" for step in recipe.extractors if step.options.get("checksum") == checksum]
    if not keys:
        raise EmovoteError(f"{directory}: this is not an encoder that the model was trained with.")
    return stored.with_overrides(dict.fromkeys(keys, directory))
