"""Corpus statistics and validation, as reported by `emovote check`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from emovote.analysis.validation.findings import Finding, find_data_issues
from emovote.audio.clip import Format
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.corpus.records import Corpus, Utterance
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.resources import Resources
from emovote.pipeline.variants import TrainingVariants


@dataclass(frozen=True)
class CheckResult:
    """Result of `emovote.check`. All counts cover only the readable utterances.

    Attributes
    ----------
    corpus, form : str
        The corpus's name and a description of its format.
    utterances : int
        Number of utterances.
    seconds : dict of str to float
        The "total", "shortest", "median" and "longest" duration.
    formats, classes : dict of str to int
        Utterance counts by audio format and by class.
    speakers : dict of str to dict
        Each speaker's utterance counts by class. The key "" counts unlabelled utterances.
    findings : list of Finding
        The detected data issues.
    notes : list of str
        How the corpus was parsed.
    """

    corpus: str
    form: str
    utterances: int
    seconds: dict[str, float]
    formats: dict[str, int]
    classes: dict[str, int]
    speakers: dict[str, dict[str, int]]
    findings: list[Finding]
    notes: list[str]


def check_corpus(corpus: Corpus, resources: Resources) -> CheckResult:
    """Decode every utterance, without extracting features, and collect statistics and data issues."""
    extraction = Extraction.from_steps(Segmentation(), TrainingVariants(), [], resources, cached=True)
    dataset = Dataset.extract(corpus.utterances, extraction)
    format_counts = Counter(_describe_format(inspection.format) for inspection in dataset.recording_infos)
    class_counts = Counter(utterance.label for utterance in dataset.utterances if utterance.label)
    return CheckResult(
        corpus=corpus.name,
        form=corpus.description,
        utterances=len(dataset.utterances),
        seconds=_summarize_durations([inspection.seconds for inspection in dataset.recording_infos] or [0.0]),
        formats=dict(format_counts.most_common()),
        classes=dict(sorted(class_counts.items())),
        speakers=_count_classes_by_speaker(dataset.utterances),
        findings=find_data_issues(corpus, dataset),
        notes=list(corpus.notes),
    )


def _describe_format(audio_format: Format) -> str:
    return f"{audio_format.codec}, {audio_format.sampling_rate} Hz, {audio_format.channels} ch"


def _summarize_durations(seconds: Sequence[float]) -> dict[str, float]:
    return {"total": sum(seconds), "shortest": min(seconds), "median": median(seconds), "longest": max(seconds)}


def _count_classes_by_speaker(utterances: Sequence[Utterance]) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for utterance in utterances:
        if utterance.speaker:
            counts[utterance.speaker][utterance.label] += 1
    return {speaker: dict(counts[speaker]) for speaker in sorted(counts)}
