"""Records of the files that emovote wrote, with their SHA-256 digests at the time of writing."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from emovote.core.storage.files import compute_file_digest

MANIFEST_NAME = ".emovote-files.json"
FILE_RECORDS_NAME = ".emovote-outputs.json"
# Tolerance for modification times: copying a directory stamps its files in any order.
_MTIME_TOLERANCE_SECONDS = 10

# By file name: the SHA-256 that emovote wrote, with the id of the batch that wrote it (empty outside `predict`).
# While a file is being replaced, it has two entries.
FileRecords = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Manifest:
    """The files of a result directory. `digests` maps relative paths to SHA-256 digests, 2 during a replacement."""

    directory: Path
    digests: dict[str, list[str]] = field(default_factory=dict)
    finished: bool = False

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the manifest of a directory. A missing or corrupt manifest lists no files."""
        try:
            stored = json.loads((directory / MANIFEST_NAME).read_text("utf-8"))
            digests, root = stored.get("sha256", {}), directory.resolve()
            contained_names = [name for name in stored["files"] if root in (directory / name).resolve().parents]
            return cls(
                directory, {name: list(digests.get(name, [])) for name in contained_names}, bool(stored["finished"])
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls(directory)

    def write(self, path: Path) -> None:
        stored = {"files": sorted(self.digests), "finished": self.finished, "sha256": self.digests}
        path.write_text(json.dumps(stored), "utf-8")

    def is_managed(self, name: str) -> bool:
        """Return whether emovote wrote the file `name` and it is unmodified."""
        path = self.directory / name
        if name not in self.digests or path.is_symlink() or not path.is_file():
            return False
        if self.digests[name]:
            return compute_file_digest(path) in self.digests[name]
        # Release 0.2.0 recorded only names, after it had written the files.
        return path.stat().st_mtime <= (self.directory / MANIFEST_NAME).stat().st_mtime + _MTIME_TOLERANCE_SECONDS


def read_file_records(directory: Path) -> FileRecords:
    """Return the records of the single-file outputs in `directory`. A missing or damaged record file has none."""
    try:
        stored = json.loads((directory / FILE_RECORDS_NAME).read_text("utf-8"))
        return {str(name): dict(batch_ids) for name, batch_ids in stored["files"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def write_file_records(path: Path, records: FileRecords) -> None:
    path.write_text(json.dumps({"files": records}, sort_keys=True), "utf-8")
