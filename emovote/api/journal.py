"""The append-only record of a batch's predictions, from which an interrupted batch resumes.

The first line is a `BatchIdentity`. Each utterance then has one JSON object per prediction, and a JSON array that
commits them. Whatever follows the last array is discarded, so the process may be killed at any byte.
"""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from safetensors import SafetensorError, safe_open

from emovote import __version__
from emovote.core.errors import EmovoteError, Rejection
from emovote.corpus.records import Utterance
from emovote.inference.baseline.reference import Reference
from emovote.inference.model import Model
from emovote.inference.prediction import Prediction


@dataclass(frozen=True)
class BatchIdentity:
    """All that decides a batch's outputs, except the content of its audio files. A stream has no `inputs_digest`."""

    version: str
    model_checksum: str
    options: dict[str, str]
    inputs_digest: str | None

    @classmethod
    def from_arguments(cls, model: Model, utterances: Sequence[Utterance], options: Mapping[str, object]) -> Self:
        option_texts = {name: str(value) for name, value in options.items()}
        return cls(__version__, _get_model_checksum(model), option_texts, _hash_utterances(utterances))

    def describe_difference(self, earlier: "BatchIdentity") -> str | None:
        """Return how the batch `earlier` differs from this one, or None if it does not."""
        if earlier.version != self.version:
            return f"emovote {earlier.version}, and this is {self.version}"
        if earlier.model_checksum != self.model_checksum:
            return "another model"
        changes = [
            f"{name} was {earlier.options.get(name)} and is now {value}"
            for name, value in self.options.items()
            if earlier.options.get(name) != value
        ]
        if changes:
            return f"other options ({'; '.join(changes)})"
        if earlier.inputs_digest != self.inputs_digest:
            return "other inputs (the recordings, their order, their time ranges or their turns differ)"
        return None


class Commit(NamedTuple):
    """A completed utterance. `file_stamp` is from before it was read, and its lines end at the byte `end_offset`."""

    seconds: float
    file_stamp: str
    end_offset: int


class Journal:
    """The journal at `path`. Only `commits` stay in memory. `identity` is None if `path` holds no journal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity: BatchIdentity | None = None
        self.overwrite = False
        self.commits: list[Commit] = []
        self._header_size = 0
        self._file: BinaryIO
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError), path.open("rb") as file:
            self._scan_lines(file)

    def _scan_lines(self, file: BinaryIO) -> None:
        line = file.readline()
        if not line.endswith(b"\n"):
            return
        header = json.loads(line)
        self.overwrite, self.identity = header["overwrite"], BatchIdentity(**header["identity"])
        offset = self._header_size = len(line)
        for line in file:
            offset += len(line)
            entry = json.loads(line)
            if isinstance(entry, list) and line.endswith(b"\n"):
                seconds, file_stamp = entry
                self.commits.append(Commit(seconds, file_stamp, offset))

    def open_new(self, identity: BatchIdentity, *, overwrite: bool) -> None:
        self.identity, self.overwrite, self.commits = identity, overwrite, []
        self._file = self.path.open("wb")
        self._append_line({"identity": asdict(identity), "overwrite": overwrite})
        self._file.flush()
        self._header_size = self._file.tell()

    def open_existing(self) -> None:
        os.truncate(self.path, self._get_start_offset(len(self.commits)))
        self._file = self.path.open("ab")

    def close(self) -> None:
        with suppress(OSError):  # a failed flush has been reported, and its bytes are uncommitted
            self._file.close()

    def append_prediction(self, prediction: Prediction) -> None:
        self._append_line(vars(prediction) | {"refusal": prediction.refusal and vars(prediction.refusal)})

    def commit_utterance(self, seconds: float, file_stamp: str) -> None:
        self._append_line([seconds, file_stamp])
        self._file.flush()
        self.commits.append(Commit(seconds, file_stamp, self._file.tell()))

    def read_predictions(self, utterance_index: int) -> Iterator[Prediction]:
        with self.path.open("rb") as file:
            file.seek(self._get_start_offset(utterance_index))
            while isinstance(entry := json.loads(file.readline()), dict):
                entry["refusal"] = entry["refusal"] and Rejection(**entry["refusal"])
                entry["intervals"] = {target: tuple(bounds) for target, bounds in entry["intervals"].items()}
                yield Prediction(**entry)

    def _get_start_offset(self, utterance_index: int) -> int:
        return self.commits[utterance_index - 1].end_offset if utterance_index else self._header_size

    def _append_line(self, entry: Any) -> None:
        self._file.write(json.dumps(entry, separators=(",", ":"), default=np.generic.item).encode() + b"\n")


def get_file_stamp(utterance: Utterance) -> str:
    """Return the size and modification time of the utterance's file, or "" if it has none."""
    if utterance.audio is None:
        with suppress(OSError, ValueError):
            status = Path(utterance.file).stat()
            return f"{status.st_size}:{status.st_mtime_ns}"
    return ""


def identify_baseline(baseline: str | Reference) -> str:
    """Return a text that changes with the option `baseline`, and with the list or the files of a reference."""
    if isinstance(baseline, str):
        return baseline
    content = _hash_utterances(baseline.utterances), list(map(get_file_stamp, baseline.utterances))
    return f"{baseline} with the checksum {hashlib.sha256(ascii(content).encode()).hexdigest()[:12]}"


def _hash_utterances(utterances: Sequence[Utterance]) -> str | None:
    digest = hashlib.sha256()
    for utterance in utterances:
        digest.update(ascii((utterance, getattr(utterance, "turns", None))).encode())
        if isinstance(utterance.audio, bytes):
            digest.update(utterance.audio)
        elif isinstance(utterance.audio, tuple):
            samples = np.asarray(utterance.audio[0])
            digest.update(ascii((samples.dtype, samples.shape, utterance.audio[1])).encode() + samples.tobytes())
        elif utterance.audio is not None:
            return None
    return digest.hexdigest()


def _get_model_checksum(model: Model) -> str:
    """Return the checksum in the header of the model's file. A model without a file is saved to get one."""
    if model.path:
        with suppress(OSError, SafetensorError, KeyError, TypeError):
            return _read_checksum(model.path)
    with suppress(OSError, EmovoteError), tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model"))
        return _read_checksum(Path(directory, "model"))
    return uuid.uuid4().hex  # a plugin that cannot be saved still predicts, but equals no other model


def _read_checksum(path: Path) -> str:
    with safe_open(path, "np") as file:
        return str(file.metadata()["sha256"])
