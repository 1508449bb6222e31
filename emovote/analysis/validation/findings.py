"""Detection of the data issues that `emovote check` reports, with a remedy for each kind."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from emovote.audio.segmentation.segments import RecordingInfo
from emovote.core.folds import group_indices_by_value
from emovote.corpus.records import Corpus, Utterance
from emovote.evaluation.leakage.confounds import find_confounds
from emovote.pipeline.dataset import Dataset

_MAX_CLIPPED_FRACTION = 0.01
_MIN_CLASS_SIZE = 10
_END_TOLERANCE_SECONDS = 0.1

_ADVICE_BY_KIND = {
    "missing": "Correct the path, which is relative to the table, or remove the row.",
    "unreadable": "Export the file again, or remove it. It is excluded.",
    "silent": "Record it again, or remove it. It is excluded.",
    "no speech": "Listen to it. It is excluded from training, and counts as an error in a test set.",
    "too short": "Check its start and end, or remove it. It is excluded.",
    "over a limit": "Trim or convert it. It is excluded.",
    "no such channel": "Correct the channel number, which starts at 1. It is excluded.",
    "no such track": "Correct the track number, which starts at 1. It is excluded.",
    "truncated": "Copy or export the file again. Until then, the remaining audio is used.",
    "damaged": "Copy or export the file again. Until then, the decodable audio is used.",
    "clipped": "Use an unclipped original if there is one. It is used unchanged.",
    "misnamed": "Rename it to match the other files, or list the corpus in a table.",
    "unlabelled": "Label it, or move it into a class directory. It is excluded from training and testing.",
    "several labels": "Choose one label for it. It is excluded.",
    "in no part": "Assign it to the train, dev or test partition. It is excluded.",
    "listed twice": "Remove the duplicate row. It counts once.",
    "a command": "Run the command yourself, and list the audio file that it writes. It is excluded.",
    "duplicate": "Keep one copy. Duplicates never span a training set and its test set, but each is scored.",
    "conflicting labels": "Listen, and keep the copy with the correct label.",
    "tiny class": "Add recordings, merge the class with `merge`, or exclude it with `drop`.",
    "no speaker": "Fill in the speaker column. Until then, no run is known to be speaker-independent.",
    "tied votes": "Add a rater, or merge the classes with `merge`. It is excluded from training and testing.",
    "label follows speaker": "Record each speaker in several classes, or a model learns voices, not emotions.",
    "label follows sentence": "Record each sentence in several classes, or a model learns words, not emotions.",
    "label follows corpus": "Add classes that the corpora share, or a model learns corpora, not emotions.",
    "label follows format": "Record and store all classes in one format. Training stops if bandwidth or codec differs.",
}
_DEFAULT_ADVICE = "Fix or remove it."


@dataclass(frozen=True)
class Finding:
    """A data issue: its `kind`, the affected `files`, the cause (`reason`) and the remedy (`advice`)."""

    kind: str
    files: list[str]
    reason: str
    advice: str


def find_data_issues(corpus: Corpus, dataset: Dataset) -> list[Finding]:
    known_issues = [*corpus.excluded, *(issue for _, issue in dataset.unreadable), *corpus.warnings]
    findings = [_make_finding(issue.kind, issue.reason, [issue.file]) for issue in known_issues]
    for utterance, inspection in zip(dataset.utterances, dataset.recording_infos, strict=True):
        findings += [
            _make_finding(kind, reason, [utterance.file]) for kind, reason in _find_audio_issues(utterance, inspection)
        ]
    findings += _find_duplicates(dataset)
    findings += _find_small_classes(dataset.utterances)
    findings += _find_missing_speakers(dataset.utterances)
    findings += _find_confounded_labels(corpus, dataset)
    return findings


def _make_finding(kind: str, reason: str, files: Sequence[str] = ()) -> Finding:
    return Finding(kind, list(files), reason, _ADVICE_BY_KIND.get(kind, _DEFAULT_ADVICE))


def _find_audio_issues(utterance: Utterance, inspection: RecordingInfo) -> Iterator[tuple[str, str]]:
    """Yield the kind and the reason of each issue in an utterance's audio."""
    audio_format = inspection.format
    if inspection.refusal:
        yield inspection.refusal.kind, inspection.refusal.reason
    missing_seconds = utterance.end - (utterance.start or 0) - inspection.seconds if utterance.end else 0
    if audio_format.truncated:
        loss_text = f", and {audio_format.lost_seconds:.2f} s are lost" if audio_format.lost_seconds else ""
        yield "truncated", f"it is cut off after {inspection.seconds:.2f} s{loss_text}"
    elif audio_format.lost_seconds:
        yield "damaged", f"{audio_format.lost_seconds:.2f} s of it could not be decoded"
    elif missing_seconds > _END_TOLERANCE_SECONDS:
        yield "truncated", f"it stops {missing_seconds:.2f} s before the listed end, {utterance.end:g} s"
    if audio_format.clipped_share > _MAX_CLIPPED_FRACTION:
        yield "clipped", f"{audio_format.clipped_share:.1%} of its samples are at full scale"


def _find_duplicates(dataset: Dataset) -> Iterator[Finding]:
    if not dataset.utterances:
        return
    for rows in group_indices_by_value(dataset.duplicate_groups).values():
        if len(rows) == 1:
            continue
        utterances = [dataset.utterances[row] for row in rows]
        reason = "the same recording"
        labels = list(dict.fromkeys(utterance.label for utterance in utterances if utterance.label))
        if labels:
            reason += f", labelled {' and '.join(labels)}"
        kind = "conflicting labels" if len(labels) > 1 else "duplicate"
        yield _make_finding(kind, reason, [utterance.file for utterance in utterances])


def _find_small_classes(utterances: Sequence[Utterance]) -> Iterator[Finding]:
    counts = Counter(utterance.label for utterance in utterances if utterance.label)
    if len(counts) == 1:
        yield _make_finding("tiny class", "there must be two classes or more, not 1")
    for label, count in sorted(counts.items()):
        if count < _MIN_CLASS_SIZE:
            yield _make_finding("tiny class", f"'{label}' has only {count} utterances")


def _find_missing_speakers(utterances: Sequence[Utterance]) -> Iterator[Finding]:
    files = [utterance.file for utterance in utterances if not utterance.speaker]
    if 0 < len(files) < len(utterances):
        yield _make_finding("no speaker", f"{len(files)} utterances have none, though others do", files)


def _find_confounded_labels(corpus: Corpus, dataset: Dataset) -> Iterator[Finding]:
    for confound in find_confounds(dataset, [corpus], dataset.collect_field("label")):
        factor = confound.factor if confound.factor in ("speaker", "sentence", "corpus") else "format"
        yield _make_finding(f"label follows {factor}", str(confound))
