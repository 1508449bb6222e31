"""Runs one adaptation at a time in a subprocess, and keeps its report and model file."""

import json
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from emovote.core.errors import EmovoteError
from emovote.core.text import format_count, format_list
from emovote.inference.model import Model
from emovote.report.escaping import escape_control_characters
from emovote.server.annotation.corrections import ClipKey
from emovote.server.annotation.schemes import LabelScheme
from emovote.server.annotation.session import AnnotationSession


class AdaptationRunner:
    """`model_file` has the bytes of the last adapted model. No file remains on disk."""

    def __init__(self, session: AnnotationSession, base: Model) -> None:
        self._session, self._base_model = session, base
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopping = False
        self._labels: dict[ClipKey, str] = {}
        self._report: dict[str, Any] | None = None
        self.model_file: bytes | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def get_status(self) -> dict[str, Any]:
        """Return the state. `obstacle` is an unmet precondition, and `outdated` means that labels changed since."""
        labels = get_labels(self._session)
        return {
            "running": self.is_running,
            "base": escape_control_characters(self._base_model.name),
            "obstacle": self._check_preconditions(labels),
            "report": self._report,
            "outdated": self._report is not None and labels != self._labels,
        }

    def start(self) -> None:
        with self._lock:
            if self.is_running:
                return
            labels = get_labels(self._session)
            error_message = self._check_preconditions(labels)
            if error_message:
                raise EmovoteError(error_message)
            self._labels, self._report, self.model_file = labels, None, None
            self._thread = threading.Thread(target=self._run_adaptation, name="emovote-adapt", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        with self._lock:
            self._is_stopping = True
            if self._process:
                self._process.kill()
        if self._thread:
            self._thread.join()

    def _check_preconditions(self, labels: dict[ClipKey, str]) -> str | None:
        try:
            for task in (self._session.prediction_store.task, self._base_model.fitted.task):
                task.require_classification("Adapting")
        except EmovoteError as error:
            return str(error)
        if len(set(labels.values()) - _find_singleton_labels(labels)) < 2:
            return "Adaptation requires two different labels with at least two recordings each."
        return None

    def _run_adaptation(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="emovote-adapt-") as directory:
                self._report = self._adapt_in_directory(Path(directory))
        except (EmovoteError, OSError) as error:
            self._report = {"error": escape_control_characters(str(error))}

    def _adapt_in_directory(self, directory: Path) -> dict[str, Any]:
        """Run the worker on copies in `directory`, which isolates it from later corrections and model file changes."""
        table_path, output_path, report_path = (
            directory / "corrections.csv",
            directory / "adapted.emovote",
            directory / "report.json",
        )
        base_path = directory / "base" / f"{self._base_model.name}.emovote"
        classes_path = directory / "classes.json"
        classes, warnings = write_training_table(self._session, self._labels, table_path)
        classes_path.write_text(json.dumps(classes), "utf-8")
        self._base_model.save(base_path)
        self._run_worker(table_path, base_path, classes_path, output_path, report_path)
        if not report_path.exists():
            raise EmovoteError("The adaptation process exited without a result. See the server's log.")
        result = json.loads(report_path.read_text("utf-8"))
        if "error" in result:
            raise EmovoteError(result["error"])
        result["cautions"] += warnings
        self.model_file = output_path.read_bytes()
        return result

    def _run_worker(self, *paths: Path) -> None:
        # -P prevents importing a directory named emovote from the working directory.
        command = [sys.executable, "-P", "-m", f"{__package__}.adapt_worker", *map(str, paths)]
        with self._lock:
            if self._is_stopping:
                return
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        self._process.wait()


def get_labels(session: AnnotationSession) -> dict[ClipKey, str]:
    return {key: cells.get("label", "") for key, cells in session.get_corrections().items()}


def write_training_table(
    session: AnnotationSession, labels: dict[ClipKey, str], path: Path
) -> tuple[list[str], list[str]]:
    """Write the usable `labels` to `path`. Return the classes that the model keeps, and warnings about exclusions."""
    assert isinstance(session.scheme, LabelScheme)
    conflicts = session.corrections.find_conflicts("label") & labels.keys()
    labels = {key: label for key, label in labels.items() if key not in conflicts}
    singleton_labels = _find_singleton_labels(labels)
    keys = [key for key, label in labels.items() if label not in singleton_labels]
    # A fully annotated corpus is as unbiased as a random sample, in any order.
    session.corrections.copy_to(path, keys, {"picked_by": "random"} if session.is_complete else {})
    warnings = []
    if singleton_labels:
        warnings.append(f"Labels with only one recording were excluded: {format_list(sorted(singleton_labels))}.")
    if conflicts:
        warnings.append(f"Excluded {format_count(len(conflicts), 'recording')} with conflicting labels in the table.")
    return session.scheme.get_adaptation_classes(labels.values()), warnings


def _find_singleton_labels(labels: dict[ClipKey, str]) -> set[str]:
    """Return the labels with one recording, which cannot be in both a training set and a test set."""
    return {label for label, count in Counter(labels.values()).items() if count == 1}
