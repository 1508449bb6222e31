"""Download public corpora by name, and verify their checksums."""

import logging
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.storage.files import compute_file_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Archive:
    url: str
    checksum: str
    credit: str


ARCHIVES = {
    "emodb": Archive(
        "https://zenodo.org/records/7447302/files/emodb.zip",
        "md5:9d21362dbc5676ef3ab4745d83ced0db",
        "EMO-DB, by Burkhardt, Paeschke, Rolfes, Sendlmeier and Weiss (2005)",
    ),
    "ravdess": Archive(
        "https://zenodo.org/records/1188976/files/Audio_Speech_Actors_01-24.zip",
        "md5:bc696df654c87fed845eb13823edef8a",
        "RAVDESS, by Livingstone and Russo (2018), CC BY-NC-SA 4.0: not for commercial use",
    ),
}


def download_corpus(name: str, cache_directory: Path) -> Path:
    """Return the directory of the corpus `name`, which is downloaded first unless it exists.

    The directory appears only when it is complete. An interrupted download resumes in the next call.
    """
    archive, directory = ARCHIVES[name], cache_directory / name
    if directory.is_dir():
        return directory
    from filelock import FileLock

    log.info("Downloading %s", archive.credit)
    partial_file, staging_directory = (cache_directory / f".{name}.{suffix}" for suffix in ("partial", "staging"))
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / f".{name}.lock"):
            if not directory.is_dir():  # another process may have finished while this one waited for the lock
                _download_archive(archive, partial_file)
                shutil.rmtree(staging_directory, ignore_errors=True)
                with zipfile.ZipFile(partial_file) as members:
                    members.extractall(staging_directory)
                staging_directory.rename(directory)
                partial_file.unlink()
    except OSError as error:
        raise EmovoteError(
            f"{cache_directory}: the corpus {name} could not be saved ({error.strerror}). "
            "Set EMOVOTE_CACHE to a writable directory with free space."
        ) from None
    return directory


def _download_archive(archive: Archive, partial_file: Path) -> None:
    """Append the missing bytes to `partial_file`, and verify it. A file with a wrong checksum is deleted."""
    from emovote.core.storage.download import DownloadError, RemoteFile

    try:
        with RemoteFile(archive.url) as remote, partial_file.open("ab") as stream:
            stream.writelines(remote.read_range(stream.tell()))
    except DownloadError as error:
        alternative = "You can also download and unpack the archive yourself, and pass its directory."
        sentences = (f"{archive.url}: the download failed ({error.cause}).", error.advice, alternative)
        raise EmovoteError(" ".join(filter(None, sentences))) from None
    algorithm, _, expected_digest = archive.checksum.partition(":")
    if compute_file_digest(partial_file, algorithm) != expected_digest:
        partial_file.unlink()
        raise EmovoteError(f"{archive.url}: the download does not match its checksum, and was deleted. Try again.")
