"""Read Kaldi data directories. A command in `wav.scp` is never run."""

from collections.abc import Mapping
from pathlib import Path

from emovote.core.errors import EmovoteError
from emovote.core.text import read_text
from emovote.corpus.columns.partitions import find_partition_in_name
from emovote.corpus.files import make_absolute
from emovote.corpus.records import Cells, CorpusOptions, DataIssue, RawCorpus, RawTable
from emovote.corpus.tables.audio_paths import create_finder, resolve_table_audio, set_partition

_COLUMN_NAMES = {"spk": "speaker", "emo": "emotion", "lab": "label", "class": "label"}
# These duplicate information in the audio or in `segments`.
_REDUNDANT_FILES = ("utt2dur", "utt2num_frames", "utt2num_samples")


def find_kaldi_directories(directory: Path) -> list[Path]:
    """Return `directory` if it is a data directory, or else its train, dev and test data directories."""
    if (directory / "wav.scp").is_file():
        return [directory]
    return [path.parent for path in sorted(directory.glob("*/wav.scp")) if find_partition_in_name(path.parent.name)]


def read_kaldi(directory: Path, options: CorpusOptions) -> RawCorpus:
    directory = make_absolute(directory)
    combined = RawCorpus("a Kaldi data directory", directory)
    for data_directory in find_kaldi_directories(directory):
        raw_corpus = _read_data_directory(data_directory, options)
        if data_directory != directory:
            set_partition(raw_corpus, find_partition_in_name(data_directory.name))
        combined.extend(raw_corpus)
    return combined


def _read_data_directory(directory: Path, options: CorpusOptions) -> RawCorpus:
    recordings, columns = _read_key_values(directory / "wav.scp"), _read_columns(directory)
    genders = _read_key_values(directory / "spk2gender") if (directory / "spk2gender").is_file() else {}
    table, command_issues = RawTable(str(directory / "wav.scp"), directory.name), []
    for name, (location, cells) in _read_utterances(directory, recordings).items():
        cells |= {column: values.get(name, "") for column, values in columns.items()}
        cells.setdefault("gender", genders.get(cells.get("speaker", ""), ""))
        cells["file"] = recordings[cells["recording"]]
        if cells["file"].endswith("|"):
            reason = "wav.scp specifies a command, which is never run; replace it with the audio file's path"
            command_issues.append(DataIssue(location, "a command", reason))
        else:
            table.records.append((location, cells))
    raw_corpus = resolve_table_audio(
        table, create_finder(directory, options), CorpusOptions(file_column="file", exclude=options.exclude)
    )
    raw_corpus.excluded += command_issues
    raw_corpus.sources = [
        file for file in sorted(directory.iterdir()) if file.is_file() and file.suffix in ("", ".scp")
    ]
    return raw_corpus


def _read_columns(directory: Path) -> dict[str, dict[str, str]]:
    """Read each `utt2NAME` file as the column NAME."""
    columns = {}
    for file in sorted(directory.glob("utt2*")):
        if file.name not in _REDUNDANT_FILES:
            name = file.name.removeprefix("utt2").lower()
            columns[_COLUMN_NAMES.get(name, name)] = _read_key_values(file)
    if (directory / "text").is_file():
        columns.setdefault("text", _read_key_values(directory / "text"))
    return columns


def _read_utterances(directory: Path, recordings: Mapping[str, str]) -> dict[str, tuple[str, Cells]]:
    """Return each utterance's location, recording and time range. The fifth field of a segment is its channel."""
    if not (directory / "segments").is_file():
        return {name: (f"{directory / 'wav.scp'}, '{name}'", {"recording": name}) for name in recordings}
    utterances = {}
    for name, entry in _read_key_values(directory / "segments").items():
        location, fields = f"{directory / 'segments'}, '{name}'", entry.split()
        if len(fields) not in (3, 4):
            raise EmovoteError(f"{location}: expected a recording, a start, an end and an optional channel.")
        if fields[0] not in recordings:
            raise EmovoteError(f"{location}: wav.scp has no recording '{fields[0]}'.")
        cells = dict(zip(("recording", "start", "end", "channel (from 0)"), fields, strict=False))
        if cells["end"].startswith("-1"):
            cells["end"] = ""
        utterances[name] = (location, cells)
    return utterances


def _read_key_values(path: Path) -> dict[str, str]:
    values_by_key: dict[str, str] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip():
            key, value, *_ = [*line.strip().split(maxsplit=1), ""]
            if values_by_key.setdefault(key, value) != value:
                raise EmovoteError(f"{path}, line {line_number}: '{key}' occurs twice, with different values.")
    return values_by_key
