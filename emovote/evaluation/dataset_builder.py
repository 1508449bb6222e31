"""Construction of one dataset from several corpora: unique ids, and the handling of unusable files."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from emovote.core.errors import EmovoteError
from emovote.corpus.raters import TIED_VOTES
from emovote.corpus.records import Corpus, DataIssue, Utterance
from emovote.corpus.speakers import unify_spellings
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.leakage.overlap import identify_dataset
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extraction import Extraction

log = logging.getLogger(__name__)

_MAX_UNUSABLE_FRACTION, _MAX_UNUSABLE_CLASS_FRACTION, _TOLERATED_FILE_COUNT = 0.2, 0.5, 5
# Rows that are excluded by design do not count as unusable.
_INTENDED_EXCLUSIONS = ("unlabelled", "listed twice", "several labels", "in no part", TIED_VOTES)
_MAX_LOGGED_ISSUES = 10


def make_ids_unique(corpora: Sequence[Corpus]) -> list[Corpus]:
    """Prefix the utterance ids of all corpora but the last.

    Speakers with equal names count as one person, unless all corpora are known datasets and these differ.
    """
    corpora = [replace(corpus, dataset_name=identify_dataset(corpus)) for corpus in corpora]
    origins, renamed = {corpus.dataset_name for corpus in corpora}, []
    are_distinct = all(origins) and len(origins) > 1
    speaker_names = {
        name for corpus in corpora for utterance in corpus.utterances for name in (utterance.speaker, utterance.group)
    }
    spellings = {} if are_distinct or len(corpora) == 1 else unify_spellings(speaker_names)
    for position, (corpus, name) in enumerate(zip(corpora, make_unique_names(corpora), strict=True), 1):
        id_prefix = "" if position == len(corpora) else f"{position}:"
        name_prefix = f"{corpus.dataset_name} " if are_distinct else ""
        utterances = [
            replace(
                utterance,
                id=id_prefix + utterance.id,
                speaker=utterance.speaker and name_prefix + spellings.get(utterance.speaker, utterance.speaker),
                group=utterance.group and name_prefix + spellings.get(utterance.group, utterance.group),
                corpus=name if len(corpora) > 1 else "",
            )
            for utterance in corpus.utterances
        ]
        renamed.append(replace(corpus, utterances=utterances))
    return renamed


def make_unique_names(corpora: Sequence[Corpus]) -> list[str]:
    """Return the corpora's names. Equal names, such as table.csv, gain their directory, or else their position."""
    names = [corpus.name for corpus in corpora]
    if len(set(names)) < len(names):
        names = [
            f"{corpus.sources[0].absolute().parent.name}/{corpus.name}" if corpus.sources else corpus.name
            for corpus in corpora
        ]
    if len(set(names)) < len(names):
        names = [f"{corpus.name} (number {position})" for position, corpus in enumerate(corpora, 1)]
    return names


def build_dataset(corpora: Sequence[Corpus], extraction: Extraction) -> tuple[Dataset, list[DataIssue]]:
    """Extract the features of corpora with unique ids. Return the dataset and the issues of the excluded files."""
    for corpus in corpora:
        log.info("%s: %d utterances, read as %s.", corpus.name, len(corpus.utterances), corpus.description)
    dataset = Dataset.extract([utterance for corpus in corpora for utterance in corpus.utterances], extraction)
    for corpus in corpora:
        _validate_unusable_fraction(corpus, dict(dataset.unreadable))
    excluded = [issue for corpus in corpora for issue in corpus.excluded] + [issue for _, issue in dataset.unreadable]
    log_exclusions(excluded)
    return dataset, excluded


def validate_speech_presence(name: str, dataset: Dataset) -> None:
    """Warn about recordings without speech, which are not trained on, and raise if there are too many."""
    pairs = zip(dataset.utterances, dataset.recording_infos, strict=True)
    files = [utterance.file for utterance, inspection in pairs if not inspection.segments]
    if not files:
        return
    message = f"no speech was detected in {len(files)} of {len(dataset.utterances)} recordings, such as {files[0]}"
    if len(files) == len(dataset.utterances) or _exceeds_limit(
        len(files), len(dataset.utterances), _MAX_UNUSABLE_FRACTION
    ):
        raise EmovoteError(
            f"{name}: {message}. For laughter, cries or other non-speech sounds, pass "
            '`overrides={"segmenter.speech_only": False}`.'
        )
    log.warning("%s: %s. They are excluded from training, and count as errors in a test set.", name, message)


def _exceeds_limit(count: int, total: int, max_fraction: float) -> bool:
    return count > _TOLERATED_FILE_COUNT and count > max_fraction * total


def log_exclusions(issues: Sequence[DataIssue]) -> None:
    for issue in issues[:_MAX_LOGGED_ISSUES]:
        log.warning("Excluded %s: %s: %s.", issue.file, issue.kind, issue.reason)
    if len(issues) > _MAX_LOGGED_ISSUES:
        log.warning("Excluded %d more; 'emovote check' lists them all.", len(issues) - _MAX_LOGGED_ISSUES)


def _validate_unusable_fraction(corpus: Corpus, issue_by_utterance: dict[Utterance, DataIssue]) -> None:
    """Raise if so many files are unusable that the rest no longer represent the corpus or a class."""
    usable_counts = Counter(utterance.label for utterance in corpus.utterances if utterance not in issue_by_utterance)
    unusable_counts = Counter(utterance.label for utterance in corpus.utterances if utterance in issue_by_utterance)
    issues = [issue_by_utterance[utterance] for utterance in corpus.utterances if utterance in issue_by_utterance]
    issues += [issue for issue in corpus.excluded if issue.kind not in _INTENDED_EXCLUSIONS]
    checks = [("files", len(issues), usable_counts.total(), _MAX_UNUSABLE_FRACTION)]
    checks += [
        (f"files of '{label}'", count, usable_counts[label], _MAX_UNUSABLE_CLASS_FRACTION)
        for label, count in unusable_counts.items()
    ]
    for subject, count, usable_count, max_fraction in checks:
        if not usable_count or _exceeds_limit(count, count + usable_count, max_fraction):
            kind_counts = Counter(issue.kind for issue in issues).most_common()
            kinds = ", ".join(f"{kind_count} {kind}" for kind, kind_count in kind_counts)
            raise EmovoteError(
                f"{corpus.name}: {count} of {count + usable_count} {subject} are unusable ({kinds}), which would "
                f"bias a result. The first is {issues[0].file}: {issues[0].reason}. "
                "'emovote check' lists them all; fix or remove them."
            )


def list_test_notes(dataset: Dataset, folds: Sequence[Fold]) -> list[str]:
    """Describe the data issues and the rejections that affect a test score."""
    notes = []
    formats = [recording.format for recording in dataset.recording_infos]
    damaged_count = sum(audio_format.truncated or audio_format.lost_seconds > 0 for audio_format in formats)
    if damaged_count:
        notes.append(f"{damaged_count} files are damaged and were partly used; 'emovote check' names them.")
    labelled_recordings = set(zip(dataset.duplicate_groups.tolist(), dataset.collect_field("label"), strict=True))
    label_counts = Counter(recording for recording, _ in labelled_recordings)
    conflict_count = sum(count > 1 for count in label_counts.values())
    if conflict_count:
        notes.append(f"{conflict_count} recordings occur under more than one label; 'emovote check' names them.")
    for reason, count in Counter(reason for fold in folds for reason in fold.refusals.values()).most_common():
        notes.append(f"Refused, and counted as errors: {count} of the test utterances ({reason}).")
    return notes
