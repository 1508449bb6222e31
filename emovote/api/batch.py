"""The output files of one `predict` call: guarded, journaled, and resumable after an interruption."""

import hashlib
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from emovote.api.journal import BatchIdentity, Journal, get_file_stamp, identify_baseline
from emovote.api.options import PathLike
from emovote.api.timeline_outputs import TimelineOutputs
from emovote.audio.segmentation.segments import RecordingInfo
from emovote.core.errors import EmovoteError
from emovote.core.storage.files import compute_file_digest, translate_write_errors
from emovote.core.storage.manifest import read_file_records
from emovote.core.storage.output_guard import OutputGuard, find_free_path, get_internal_path, lock_output
from emovote.corpus.records import Utterance
from emovote.corpus.turns.matching import list_turn_files
from emovote.inference.baseline.reference import Reference
from emovote.inference.formatting import RowFormatter
from emovote.inference.model import Model
from emovote.inference.options import PredictionOptions
from emovote.inference.prediction import Prediction, get_recording_key
from emovote.inference.timelines import Timeline, build_timelines
from emovote.inference.windows import resample_timeline
from emovote.pipeline.extraction import RecordingResults, wrap_results
from emovote.report.prediction_writers import ROW_SUFFIXES, format_header, format_row, validate_suffix

log = logging.getLogger(__name__)

_COMPARISON_BLOCK_BYTES = 2**20


class RowFile:
    """The rows of `path`. They go to a hidden copy, and also to `path` itself unless that holds an earlier result.

    The copy is written first. So `path` is an unedited partial result exactly if it is a prefix of the copy.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._visible_copy, self._pending_copy = get_internal_path(path, "rows"), get_internal_path(path, "new-rows")
        self._files: list[BinaryIO] = []

    def is_partial_result(self) -> bool:
        if self.path.is_symlink():
            return False
        with suppress(FileNotFoundError), self.path.open("rb") as visible, self._visible_copy.open("rb") as copy:
            blocks = iter(partial(visible.read, _COMPARISON_BLOCK_BYTES), b"")
            return all(block == copy.read(len(block)) for block in blocks)
        return False

    def was_deleted(self) -> bool:
        return self._visible_copy.exists() and not os.path.lexists(self.path)

    def open_files(self, columns: RowFormatter) -> None:
        self.discard_partial_result()
        self._columns, self._suffix = columns, self.path.suffix.lower()
        self._copy = self._pending_copy if os.path.lexists(self.path) else self._visible_copy
        self._files.append(self._copy.open("wb"))
        if self._copy == self._visible_copy:
            self._files.append(self.path.open("xb"))
        self._append_text(format_header(self._suffix, columns))

    def append_prediction(self, prediction: Prediction) -> None:
        self._append_text(format_row(self._suffix, self._columns, prediction))

    def _append_text(self, text: str) -> None:
        for file in self._files:
            file.write(text.encode("utf-8", "backslashreplace"))
            file.flush()

    def close(self) -> None:
        while self._files:
            with suppress(OSError):  # a failed flush has been reported
                self._files.pop().close()

    def publish_file(self, guard: OutputGuard, batch_id: str) -> None:
        self.close()
        if self._copy == self._visible_copy:
            guard.expect_digest(self.path, compute_file_digest(self._copy))
        guard.write_file(self.path, partial(shutil.copyfile, self._copy), batch_id=batch_id)

    def keep_pending_rows(self) -> None:
        """Give the rows of an aborted stream a visible name, since they cannot be predicted again."""
        if self._pending_copy.exists():
            fallback_path = self._pending_copy.rename(find_free_path(self.path, self.path.suffix))
            log.warning("The rows of an aborted stream are in %s.", fallback_path)

    def discard_partial_result(self) -> None:
        if self.is_partial_result():
            self.path.unlink()
        self.remove_copies()

    def remove_copies(self) -> None:
        self._visible_copy.unlink(missing_ok=True)
        self._pending_copy.unlink(missing_ok=True)


class Batch:
    """Call `lock_outputs`, and within it `record_predictions`, which encloses the predictions and `publish_outputs`.

    `inputs` are as the caller named them, and `timeline_paths` are the paths of `TimelineOutputs`.
    """

    def __init__(
        self,
        model: Model,
        utterances: Sequence[Utterance],
        inputs: object,
        options: PredictionOptions,
        out: PathLike | None,
        timeline_paths: Mapping[str, PathLike | None],
    ) -> None:
        validate_suffix(out, ROW_SUFFIXES)
        self._model, self._utterances, self._options = model, utterances, options
        sources = inputs if isinstance(inputs, list | tuple) else [inputs]
        self._input_paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
        has_directory_input = any(path.is_dir() for path in self._input_paths)
        self._outputs = outputs = TimelineOutputs(utterances, timeline_paths, has_directory_input=has_directory_input)
        self._rows = RowFile(Path(out)) if out else None
        self._named_files = [*([Path(out)] if out else []), *outputs.named_files]
        # Errors name this output, and the journal is in its directory.
        self._main_output = (self._named_files or outputs.directories)[0]
        self._anchor = self._main_output
        if not self._named_files:  # batches with other recordings may share the directory
            paths = [path.resolve() for path in self._input_paths]
            self._anchor = self._main_output / _hash_text(ascii((paths, list(outputs.locations))))
        directory = self._anchor.parent.resolve()
        locations = {name: _make_relative(path, directory) for name, path in outputs.locations.items()}
        output_options = {name: locations.get(name) for name in timeline_paths}
        # The digest of the utterances covers the other two options.
        option_values = {name: value for name, value in vars(options).items() if name not in ("turns", "sampling_rate")}
        option_values["baseline"] = identify_baseline(options.baseline)
        self._identity = BatchIdentity.from_arguments(model, utterances, option_values | output_options)
        self._file_stamps = [get_file_stamp(utterance) for utterance in utterances]
        self._id = _hash_text(ascii((self._identity, self._file_stamps)))
        self._row_count = 0
        self._is_resuming = False

    @property
    def completed_count(self) -> int:
        """The number of leading utterances whose predictions are in the journal."""
        return len(self._journal.commits) if self._is_resuming else 0

    @property
    def _is_stream(self) -> bool:
        return self._identity.inputs_digest is None

    @contextmanager
    def lock_outputs(self, *, overwrite: bool, resume: bool) -> Iterator[None]:
        """Reject the batch unless it may write all its outputs. Nothing is changed until `record_predictions`."""
        if resume and self._is_stream:
            raise EmovoteError("`resume` needs inputs that can be read again, and a stream cannot be.")
        unnamed_files = self._outputs.unnamed_files
        audio_files = (utterance.file for utterance in self._utterances if utterance.file)
        inputs = [self._model.path, *self._input_paths, *list_turn_files(self._options.turns), *audio_files]
        if isinstance(self._options.baseline, Reference):
            inputs += self._options.baseline.files
        self._guard = OutputGuard(
            files=self._named_files, shared_files=unnamed_files, inputs=inputs, overwrite=overwrite
        )
        with ExitStack() as stack:
            stack.enter_context(self._guard.lock_outputs())
            if not self._named_files:
                stack.enter_context(lock_output(self._main_output, get_internal_path(self._anchor, "lock")))
            self._journal = Journal(get_internal_path(self._anchor, "journal"))
            has_partial_rows = bool(self._rows and self._rows.is_partial_result())
            if resume and self._journal.identity:
                self._validate_resumable(self._journal.identity)
                self._is_resuming = True
            elif not overwrite:
                self._reject_partial_result(has_partial_rows, resume)
            self._overwrite = overwrite or (self._is_resuming and self._journal.overwrite)
            files = [*self._named_files[has_partial_rows:], *unnamed_files]
            self._guard.reserve_files(files, overwrite=self._overwrite, batch_id=self._id if resume else "")
            yield

    def _validate_resumable(self, earlier: BatchIdentity) -> None:
        advice = "or pass `overwrite=True` without `resume` to start again."
        if difference := self._identity.describe_difference(earlier):
            raise EmovoteError(
                f"{self._main_output}: `resume` cannot finish this partial result, which was made with {difference}. "
                f"Repeat the interrupted command, {advice}"
            )
        for utterance, file_stamp, commit in zip(
            self._utterances, self._file_stamps, self._journal.commits, strict=False
        ):
            if commit.file_stamp != file_stamp:
                raise EmovoteError(
                    f"{self._main_output}: `resume` cannot finish this partial result, because {utterance.file} has "
                    f"changed since it was predicted (its size or modification time differs). "
                    f"Name another output, {advice}"
                )
        if self._model.fitted.normalizes_speakers and len(self._journal.commits) < len(self._utterances):
            self._journal.commits.clear()  # each prediction depends on all of its speaker's utterances

    def _reject_partial_result(self, has_partial_rows: bool, resume: bool) -> None:
        earlier = self._journal.identity
        if not earlier or earlier.inputs_digest is None:
            if has_partial_rows and not (resume and self._is_published(self._main_output)):
                raise EmovoteError(
                    f"{self._main_output} exists. Pass `overwrite=True` to replace it, or name another file."
                )
        elif has_partial_rows or (self._journal.commits and not (self._rows and self._rows.was_deleted())):
            raise EmovoteError(
                f"{self._main_output}: the partial result of an interrupted batch exists. "
                "Pass `resume=True` to finish it, or `overwrite=True` to start again."
            )

    def is_complete(self) -> bool:
        """Return whether the same batch has published its outputs before. The main output is published last."""
        return not self._is_resuming and bool(self._named_files) and all(map(self._is_published, self._named_files))

    def _is_published(self, path: Path) -> bool:
        batch_ids = read_file_records(path.parent).get(path.name, {})
        return path.is_file() and batch_ids.get(compute_file_digest(path)) == self._id

    @contextmanager
    def record_predictions(self, columns: RowFormatter) -> Iterator[None]:
        """Open the journal and the row file. After an exception they stay, if they hold anything, for `resume`."""
        with ExitStack() as stack:
            with translate_write_errors(self._main_output):
                if self._rows and self._journal.identity and self._journal.identity.inputs_digest is None:
                    self._rows.keep_pending_rows()
                if self._is_resuming:
                    self._journal.open_existing()
                else:
                    if self._rows:
                        self._rows.discard_partial_result()
                    self._journal.open_new(self._identity, overwrite=self._overwrite)
                stack.callback(self._journal.close)
                if self._rows:
                    stack.callback(self._rows.close)
                    self._rows.open_files(columns)
            try:
                yield
            except BaseException:
                stack.close()
                self._handle_interruption()
                raise
        self.remove_journal()

    def _handle_interruption(self) -> None:
        if not (self._row_count or self._journal.commits):
            if self._rows:
                self._rows.discard_partial_result()
            self.remove_journal()
        elif not self._is_stream:
            message = "Stopped after %d of %d utterances. Repeat the command with `resume=True` to finish."
            log.warning(message, len(self._journal.commits), len(self._utterances))
        elif self._rows:
            self._rows.keep_pending_rows()

    def remove_journal(self) -> None:
        self._journal.path.unlink(missing_ok=True)
        if self._rows:
            self._rows.remove_copies()

    def predict_recordings(self) -> Iterator[RecordingResults[Prediction]]:
        """Return the journal's recordings and then the remaining ones. Invalid options raise at this call."""
        options = replace(self._options, window=None)  # the journal holds segments, which the timeline outputs need
        recordings = self._model.predict_recordings(self._utterances[self.completed_count :], options)
        journaled = (recording.with_items(self._journal_predictions(recording)) for recording in recordings)
        return chain(self._replay_recordings(), journaled)

    def _replay_recordings(self) -> Iterator[RecordingResults[Prediction]]:
        if self.completed_count:
            log.info("Resuming after %d of %d utterances.", self.completed_count, len(self._utterances))
        for index in range(self.completed_count):
            info = RecordingInfo(self._journal.commits[index].seconds)
            yield wrap_results(self._utterances[index], self._journal.read_predictions(index), info)

    def _journal_predictions(self, recording: RecordingResults[Prediction]) -> Iterator[Prediction]:
        for prediction in recording:
            with translate_write_errors(self._main_output):
                self._journal.append_prediction(prediction)
            yield prediction
        with translate_write_errors(self._main_output):
            self._journal.commit_utterance(recording.info.seconds, self._file_stamps[len(self._journal.commits)])

    def stream_rows(
        self, recordings: Iterable[RecordingResults[Prediction]], columns: RowFormatter
    ) -> Iterator[Prediction]:
        """Write and yield the rows of `recordings`, which are from `predict_recordings`."""
        for recording in recordings:
            for prediction in resample_timeline(recording, self._options.window, columns.formatters):
                self._row_count += 1
                if self._rows:
                    with translate_write_errors(self._main_output):
                        self._rows.append_prediction(prediction)
                yield prediction

    def publish_outputs(self, columns: RowFormatter) -> None:
        self._outputs.write_files(self._guard, self._load_timeline, columns, self._model.name, self._id)
        if self._rows:
            self._rows.publish_file(self._guard, self._id)

    @cached_property
    def _indices_by_recording(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, utterance in enumerate(self._utterances):
            indices[get_recording_key(utterance)].append(index)
        return indices

    def _load_timeline(self, recording: str) -> Timeline:
        indices = self._indices_by_recording[recording]
        utterances = [self._utterances[index] for index in indices]
        durations = [self._journal.commits[index].seconds for index in indices]
        predictions = (prediction for index in indices for prediction in self._journal.read_predictions(index))
        return build_timelines(utterances, durations, predictions)[recording]


def _make_relative(path: Path, directory: Path) -> str:
    try:
        return os.path.relpath(path.resolve(), directory)
    except ValueError:  # on another Windows drive
        return str(path.resolve())


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
