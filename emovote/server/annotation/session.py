"""The annotation session: a corpus or run with its queue, predictions and corrections."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from emovote.api.arguments import parse_corpus_options, read_corpora
from emovote.core.errors import EmovoteError, Rejection, RejectionKind
from emovote.core.storage.output_paths import validate_outputs
from emovote.core.text import normalize_name
from emovote.corpus.files import make_absolute
from emovote.corpus.records import DEFAULT_CORPUS_OPTIONS, Cells, Utterance
from emovote.corpus.utterances import find_common_directory
from emovote.evaluation.dataset_builder import log_exclusions
from emovote.evaluation.run import Run
from emovote.evaluation.run_file import STATE_FILE, load_run
from emovote.inference.model import Model
from emovote.inference.prediction import Prediction
from emovote.pipeline.cache import Cache
from emovote.report.escaping import escape_control_characters
from emovote.server.annotation.corrections import ClipKey, CorrectionTable, get_default_table_path
from emovote.server.annotation.schemes import ANNOTATION_SCHEMES
from emovote.tasks import Task

log = logging.getLogger(__name__)

QueueOrder = Literal["doubt", "error", "random", "corpus"]
# Adaptation needs a random sample: ordering by error or uncertainty omits what the model already predicts correctly.
DEFAULT_ORDER: QueueOrder = "random"
QueueFilter = Literal["waiting", "reviewed", "all"]

# A small batch keeps the latency low for a recording that the user opens.
_BATCH_SIZE = 8
_MAX_PRIORITY_ROWS = 200
_STOP_TIMEOUT_SECONDS = 5


class PredictionStore:
    """The prediction of each row, or None while it is pending, and its uncertainty and error, or NaN."""

    def __init__(self, task: Task, utterances: Sequence[Utterance]) -> None:
        self.task, self.scheme = task, ANNOTATION_SCHEMES[task.kind](task.names, utterances)
        self.utterances = self.scheme.utterances
        self.predictions: list[Prediction | None] = [None] * len(utterances)
        self.uncertainties, self.errors = np.full((2, len(utterances)), np.nan)
        self.shuffled_rows = np.random.default_rng(0).permutation(len(utterances))
        self.prediction_count = 0
        self.error_message = ""

    def start(self) -> None:
        """Start any background prediction."""

    def stop(self) -> None:
        """Stop any background prediction."""

    def prioritize_rows(self, rows: Iterable[int]) -> None:
        """Predict `rows` next, because they are being displayed."""

    def _store_prediction(self, row: int, prediction: Prediction) -> None:
        if prediction.is_predicted:
            self.uncertainties[row] = self.scheme.compute_uncertainty(prediction)
            self.errors[row] = self.scheme.compute_error(prediction, self.utterances[row])
        self.predictions[row] = prediction
        self.prediction_count += 1


class HeldOutPredictionStore(PredictionStore):
    """A run's predictions, each from the fold whose test set contains the recording."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.task, run.test_utterances)
        for row, prediction in enumerate(self.scheme.iter_held_out_predictions(run)):
            kind, _, reason = run.refusals.get(run.test_utterances[row].id, "").partition(": ")
            self._store_prediction(
                row, Prediction("", refusal=Rejection(cast(RejectionKind, kind), reason)) if kind else prediction
            )


class BackgroundPredictionStore(PredictionStore):
    """Predicts in a background thread, in shuffled order, so that early results are a random sample of the corpus."""

    def __init__(self, model: Model, utterances: Sequence[Utterance]) -> None:
        super().__init__(model.fitted.task, utterances)
        self._model = model
        self._priority_rows: deque[int] = deque(maxlen=_MAX_PRIORITY_ROWS)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._predict_all, name="emovote-annotation", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def prioritize_rows(self, rows: Iterable[int]) -> None:
        self._priority_rows.extend(reversed([row for row in rows if self.predictions[row] is None]))

    def _predict_all(self) -> None:
        try:
            for rows in self._iter_batches():
                predictions = self._model.stream([self.utterances[row] for row in rows])
                for row, prediction in zip(rows, predictions, strict=True):
                    self._store_prediction(row, prediction)
                    if self._stopping.is_set():
                        return
        except EmovoteError as error:
            self.error_message = str(error)
            log.warning("Background prediction failed: %s", error)
        finally:
            if self.prediction_count < len(self.utterances) and not self.error_message:
                self.error_message = "see the server's log."

    def _iter_batches(self) -> Iterator[list[int]]:
        remaining_rows = iter(self.shuffled_rows.tolist())
        while self.prediction_count < len(self.utterances):
            pending_rows = (
                row for row in chain(self._pop_priority_rows(), remaining_rows) if self.predictions[row] is None
            )
            rows = list(dict.fromkeys(islice(pending_rows, _BATCH_SIZE)))
            yield self._expand_to_speakers(rows) if self._model.fitted.normalizes_speakers else rows

    def _pop_priority_rows(self) -> Iterator[int]:
        while self._priority_rows:
            yield self._priority_rows.pop()

    def _expand_to_speakers(self, rows: Sequence[int]) -> list[int]:
        """Return all rows of the speakers in `rows`, because speaker normalization uses the batch's mean."""
        speakers = {self.utterances[row].speaker for row in rows}
        return [row for row, utterance in enumerate(self.utterances) if utterance.speaker in speakers]


class CorrectionConflictError(Exception):
    """The stored correction differs from the one that the client expects."""


class AnnotationSession:
    """Recordings are identified by row, their zero-based index in the corpus. `split` describes a run's split."""

    def __init__(
        self, name: str, prediction_store: PredictionStore, corrections: CorrectionTable, split: str | None = None
    ) -> None:
        self.name, self.prediction_store, self.corrections, self.split = name, prediction_store, corrections, split
        self.utterances, self.scheme = prediction_store.utterances, prediction_store.scheme
        self._common_directory = find_common_directory([utterance.file for utterance in self.utterances])
        self._is_labelled = any(map(self.scheme.get_original_cells, self.utterances))
        self._columns = {name: normalize_name(name) for name in self.scheme.columns}  # headers are read in lower case
        self._search_texts: list[str] = []
        self._clip_keys = [corrections.get_clip_key(utterance) for utterance in self.utterances]
        self._rows_by_key: dict[ClipKey, list[int]] = defaultdict(list)
        for row, key in enumerate(self._clip_keys):
            self._rows_by_key[key].append(row)

    def get_corrections(self) -> dict[ClipKey, Cells]:
        """Return the corrections of this corpus's recordings. The table may also have rows of another corpus."""
        rows = self.corrections.read_records().items()
        return {key: cells for key, cells in rows if key in self._rows_by_key and self._extract_annotation(cells)}

    @property
    def is_complete(self) -> bool:
        return len(self.get_corrections()) == len(self._rows_by_key)

    def get_summary(self) -> dict[str, Any]:
        corrected = self.get_corrections()
        return {
            "name": escape_control_characters(self.name),
            "task": self.scheme.kind,
            "split": self.split,
            "labelled": self._is_labelled,
            "choices": self.scheme.get_choices(corrected.values()),
            "table": escape_control_characters(str(self.corrections.path)),
            "recordings": len(self.utterances),
            "judged": self.prediction_store.prediction_count,
            "reviewed": len(self._get_rows(corrected)),
            "failure": escape_control_characters(self.prediction_store.error_message),
        }

    def get_queue(self, order: QueueOrder, show: QueueFilter, search: str) -> np.ndarray:
        """Return the filtered row indices in `order`. Rows whose uncertainty or error is NaN come last."""
        store = self.prediction_store
        if order in ("doubt", "error"):
            rows = np.argsort(-(store.uncertainties if order == "doubt" else store.errors), kind="stable")
        else:
            rows = store.shuffled_rows if order == "random" else np.arange(len(self.utterances))
        if show != "all":
            rows = rows[np.isin(rows, self._get_rows(self.get_corrections()), invert=show == "waiting")]
        return rows[self._match_search(search)[rows]] if search.strip() else rows

    def describe_rows(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        self.prediction_store.prioritize_rows(rows)
        corrections = self.corrections.read_records()
        return [self._describe_row(row, corrections) for row in rows]

    def set_correction(
        self, row: int, cells: Cells | None, picked_by: str, expected: Cells | None = None
    ) -> dict[str, Any]:
        """Save a correction, or remove it if `cells` is None. Return the one that it replaced, for Undo.

        With `expected`, raise `CorrectionConflictError` unless that is still the recording's correction.
        """
        utterance = self.utterances[row]
        with self.corrections.lock_table():
            previous = self.corrections.read_records().get(self._clip_keys[row], {})
            if expected is not None and self._extract_annotation(previous) != expected:
                raise CorrectionConflictError(
                    "This recording's correction was changed by someone else after yours, so it is kept."
                )
            if cells is None:
                self.corrections.remove(utterance, self._columns.values())
            else:
                self.corrections.save(utterance, self._build_cells(row, cells, picked_by))
        return {"cells": self._extract_annotation(previous) or None, "picked_by": previous.get("picked_by", "")}

    def _build_cells(self, row: int, cells: Cells, picked_by: str) -> Cells:
        utterance, prediction = self.utterances[row], self.prediction_store.predictions[row]
        return self.scheme.validate_annotation(cells, self.scheme.get_choices(self.get_corrections().values())) | {
            "original": "; ".join(self.scheme.get_original_cells(utterance).values()),
            "predicted": "; ".join(self.scheme.get_predicted_cells(prediction).values()) if prediction else "",
            "picked_by": picked_by,
        }

    def get_utterance_id(self, row: int) -> str:
        return escape_control_characters(self.utterances[row].id)

    def _describe_row(self, row: int, corrections: Mapping[ClipKey, Cells]) -> dict[str, Any]:
        utterance, prediction = self.utterances[row], self.prediction_store.predictions[row]
        cells = corrections.get(self._clip_keys[row], {})
        serialized = self.scheme.serialize_prediction(prediction) | {"error": prediction.error} if prediction else None
        return {
            "row": row,
            "id": self.get_utterance_id(row),
            "file": escape_control_characters(utterance.file.removeprefix(self._common_directory)),
            "speaker": escape_control_characters(utterance.speaker),
            **{name: getattr(utterance, name) for name in ("start", "end", "channel", "track")},
            "original": self.scheme.get_original_cells(utterance) or None,
            "correction": self._extract_annotation(cells) or None,
            "picked_by": cells.get("picked_by"),
            "answer": serialized,
        }

    def _extract_annotation(self, cells: Cells) -> Cells:
        return {name: cells[column] for name, column in self._columns.items() if cells.get(column)}

    def _get_rows(self, keys: Iterable[ClipKey]) -> list[int]:
        return [row for key in keys for row in self._rows_by_key[key]]

    def _match_search(self, search: str) -> np.ndarray:
        """Return a mask of the rows whose file name, speaker or label contain every word of `search`."""
        if not self._search_texts:
            texts = (
                f"{utterance.file.removeprefix(self._common_directory)} {utterance.speaker} {utterance.label}"
                for utterance in self.utterances
            )
            self._search_texts = list(map(normalize_name, texts))
        words = normalize_name(search).split()
        return np.array([all(word in text for word in words) for text in self._search_texts])


def open_annotation_session(
    source: Path, model: Model, table_path: Path | None, corpus_arguments: Mapping[str, Any]
) -> AnnotationSession:
    """Open `source`, a run directory or a labelled or unlabelled corpus. Prediction does not start yet."""
    corrections = CorrectionTable(table_path or get_default_table_path(source))
    if corrections.path.suffix.lower() != ".csv":
        raise EmovoteError(f"`corrections` is written as CSV, so its name must end in .csv; got {table_path}.")
    if (source / STATE_FILE).is_file():
        return _open_run_session(source, corrections, corpus_arguments)
    (corpus,) = read_corpora([source], corpus_arguments, Cache.from_environment().download_directory, labelled=False)
    _validate_table_path(corrections, [source, *corpus.sources])
    for note in corpus.notes:
        log.info("%s", note)
    log_exclusions(corpus.excluded)
    return AnnotationSession(corpus.name, BackgroundPredictionStore(model, corpus.utterances), corrections)


def _open_run_session(
    run_directory: Path, corrections: CorrectionTable, corpus_arguments: Mapping[str, Any]
) -> AnnotationSession:
    if parse_corpus_options(corpus_arguments) != DEFAULT_CORPUS_OPTIONS:
        raise EmovoteError(f"{run_directory}: a run stores its parsed corpus, so corpus options do not apply to it.")
    run = load_run(run_directory)
    _validate_table_path(corrections, [run_directory])
    return AnnotationSession(
        make_absolute(run_directory).name, HeldOutPredictionStore(run), corrections, run.split["words"]
    )


def _validate_table_path(corrections: CorrectionTable, inputs: Sequence[Path]) -> None:
    """Raise if the table's path is not writable, is one of `inputs`, or is an existing file of another kind."""
    validate_outputs(files=[corrections.path], inputs=inputs, overwrite=True)
    corrections.read_records()
    log.info("Corrections are saved in %s.", corrections.path)
