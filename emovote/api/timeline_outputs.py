"""The paths and the writers of the outputs that `predict` derives from timelines."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from emovote.api.options import PathLike
from emovote.core.errors import EmovoteError
from emovote.core.storage.output_guard import FileWriter, OutputGuard
from emovote.corpus.files import make_absolute, split_audio_suffix
from emovote.corpus.records import Utterance
from emovote.corpus.utterances import find_common_directory
from emovote.inference.formatting import RowFormatter
from emovote.inference.prediction import get_recording_key
from emovote.inference.timelines import Timeline, summarize_timelines
from emovote.report.plots.backends import FIGURE_SUFFIXES
from emovote.report.prediction_writers import ROW_SUFFIXES, validate_suffix, write_rows
from emovote.report.timeline.annotations import write_audacity_labels, write_textgrid

TimelineWriter = Callable[[Path, Timeline, RowFormatter], None]

_FILE_SUFFIXES = (".textgrid", ".txt", *FIGURE_SUFFIXES)


def _write_plot(path: Path, timeline: Timeline, columns: RowFormatter) -> None:
    from emovote.report.timeline.figure import plot_timeline

    plot_timeline(path, timeline, columns)


# The default suffix and the writer of each output that has one file per recording.
_RECORDING_FORMATS: dict[str, tuple[str, TimelineWriter]] = {
    "textgrid": (".TextGrid", write_textgrid),
    "audacity": (".txt", write_audacity_labels),
    "plot": (".png", _write_plot),
}


@dataclass(frozen=True)
class _RecordingFile:
    recording: str
    path: Path
    write: TimelineWriter


class TimelineOutputs:
    """The outputs in `paths`, by parameter name.

    "summary" and "report" are one file each. The others are a file for one recording, or a directory for any number.
    """

    def __init__(
        self, utterances: Sequence[Utterance], paths: Mapping[str, PathLike | None], *, has_directory_input: bool
    ) -> None:
        self.locations = {name: Path(path) for name, path in paths.items() if path}
        self._summary, self._report = self.locations.get("summary"), self.locations.get("report")
        validate_suffix(self._summary, ROW_SUFFIXES)
        validate_suffix(self._report, (".html", ".htm"))
        self._recordings = list(dict.fromkeys(map(get_recording_key, utterances)))
        self._recording_files = [
            _RecordingFile(recording, path, write)
            for name, (suffix, write) in _RECORDING_FORMATS.items()
            if name in self.locations
            for recording, path in self._assign_paths(self.locations[name], suffix, has_directory_input).items()
        ]
        for file in self._recording_files:
            if file.write is _write_plot:
                validate_suffix(file.path, FIGURE_SUFFIXES)

    @property
    def named_files(self) -> list[Path]:
        """The outputs whose number does not grow with the batch."""
        recording_files = self._recording_files if len(self._recordings) == 1 else []
        return [*filter(None, (self._summary, self._report)), *(file.path for file in recording_files)]

    @property
    def unnamed_files(self) -> list[Path]:
        """The files in `directories`, one per recording."""
        return [] if len(self._recordings) == 1 else [file.path for file in self._recording_files]

    @property
    def directories(self) -> list[Path]:
        return [path for name, path in self.locations.items() if name in _RECORDING_FORMATS]

    def write_files(
        self,
        guard: OutputGuard,
        load_timeline: Callable[[str], Timeline],
        columns: RowFormatter,
        model_name: str,
        batch_id: str,
    ) -> None:
        """Load one recording's timeline at a time, except for the report. `named_files[0]` is published last."""

        def write_recording_file(file: _RecordingFile, path: Path) -> None:
            timeline = load_timeline(file.recording)
            if timeline.has_predictions:
                file.write(path, timeline, columns)

        def write_report(path: Path) -> None:
            from emovote.report.timeline.page import write_timeline_page

            write_timeline_page(path, list(map(load_timeline, self._recordings)), columns, model_name)

        def write_summary(path: Path) -> None:
            timelines = map(load_timeline, self._recordings)
            write_rows(path, (row for timeline in timelines for row in summarize_timelines([timeline], columns)))

        writers: dict[Path, FileWriter] = {
            file.path: partial(write_recording_file, file) for file in self._recording_files
        }
        for path, write in ((self._report, write_report), (self._summary, write_summary)):
            if path:
                writers[path] = write
        guard.write_files({path: writers[path] for path in self.unnamed_files}, batch_id=batch_id)
        for path in reversed(self.named_files):
            guard.write_file(path, writers[path], batch_id=batch_id)

    def _assign_paths(self, location: Path, suffix: str, has_directory_input: bool) -> dict[str, Path]:
        """Return each recording's output path. A directory mirrors the recordings' names and subdirectories."""
        recordings = self._recordings
        is_file = location.suffix.lower() in _FILE_SUFFIXES and not location.is_dir()
        if len(recordings) == 1 and (is_file or not (location.is_dir() or has_directory_input)):
            return {recordings[0]: location}
        if is_file:
            raise EmovoteError(
                f"{location}: a file can show only one recording, but {len(recordings)} were given. "
                "Name a directory instead."
            )
        files = [str(make_absolute(recording)) for recording in recordings]
        root = find_common_directory(files)
        names = [file.removeprefix(root).replace(":", "") for file in files]  # files on two drives keep their letters
        stems = [split_audio_suffix(name)[0] for name in names]
        stem_counts = Counter(stem.casefold() for stem in stems)
        return {
            recording: location / ((stem if stem_counts[stem.casefold()] == 1 else name) + suffix)
            for recording, name, stem in zip(recordings, names, stems, strict=True)
        }
