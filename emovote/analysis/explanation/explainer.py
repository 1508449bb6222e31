"""Explanation of a run: acoustic differences between its labels, feature-group ablations, and their text summary."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from emovote.analysis.explanation.ablation import AblationResult, run_ablations, supports_ablation
from emovote.analysis.explanation.differences import CONTRAST_BUILDERS, FeatureDifference, estimate_contrasts
from emovote.analysis.explanation.prosodic_statistics import (
    DESCRIPTORS,
    LOUDNESS,
    is_level_normalized,
    locate_audio,
    measure_statistics,
)
from emovote.analysis.significance import ResamplingGroups
from emovote.core.display import DisplayMixin, Records
from emovote.core.runtime.process import limit_blas_threads
from emovote.core.text import format_count, format_list
from emovote.evaluation.run import Run
from emovote.pipeline.resources import Resources
from emovote.recipes.loading import load_stored_recipe
from emovote.recipes.recipe import Recipe
from emovote.tasks import Task

_NORMALIZED_LEVEL_NOTE = (
    "The recordings all have about the same level, as in a normalised corpus. Loudness is therefore not described, "
    "and the intensity statistics reflect only the intensity contour within an utterance."
)
_NO_SPEAKERS_NOTE = (
    "The run has fewer than two known speakers, so utterances were pooled and treated as independent. The "
    "differences may be speaker effects, and need not generalise to other speakers."
)
_CORRELATED_GROUPS_NOTE = (
    "The groups are correlated, so the others can compensate for a removed one. A small loss does not show that a "
    "group is unused or uninformative: see also its score alone."
)


@dataclass(frozen=True)
class Explanation(DisplayMixin):
    """Result of `emovote.explain`. `to_frame` returns the tables "traits", "differences" and "losses".

    Attributes
    ----------
    units : {"speakers", "utterances"}
        The independent units of the intervals.
    differences : list of FeatureDifference
        How the recordings differ. This does not imply that a recognizer uses the difference, nor the reverse.
    one_level : bool
        Whether the corpus is level-normalised, so that loudness cannot be compared.
    losses : list of AblationResult
        The score that each recognizer loses without each feature group.
    use_notes : list of str
        Which recognizers could be ablated, and how to interpret `losses`.
    confounds : list of dict
        The run's confounds.
    path : Path or None
        The output directory, if one was written.
    """

    corpus: str
    task: Task
    units: str
    differences: list[FeatureDifference]
    one_level: bool
    losses: list[AblationResult]
    use_notes: list[str]
    confounds: list[dict[str, Any]]
    path: Path | None = None

    @property
    def against(self) -> str:
        return self.differences[0].against

    @property
    def differences_by_name(self) -> dict[str, dict[str, FeatureDifference]]:
        """The differences by class or target, and then by statistic."""
        grouped = groupby(self.differences, attrgetter("name"))
        return {name: {result.statistic: result for result in differences} for name, differences in grouped}

    @property
    def sentences(self) -> list[str]:
        """One summary per class or target, such as "anger: higher and louder"."""
        return [
            f"{name}: {self._describe_differences(by_statistic)}"
            for name, by_statistic in self.differences_by_name.items()
        ]

    @property
    def notes(self) -> list[str]:
        """Limitations of `sentences`."""
        conditions = {_NORMALIZED_LEVEL_NOTE: self.one_level, _NO_SPEAKERS_NOTE: self.units != "speakers"}
        return [note for note, applies in conditions.items() if applies]

    @property
    def use_sentences(self) -> list[str]:
        grouped = groupby(self.losses, attrgetter("recognizer"))
        return [f"{name}: {self._describe_losses(list(losses))}" for name, losses in grouped]

    def as_dict(self) -> dict[str, Any]:
        """Return the explanation as JSON-serializable values, with None for NaN."""
        attributes = ("corpus", "units", "one_level", "sentences", "notes", "use_sentences", "use_notes", "confounds")
        return {
            **{name: getattr(self, name) for name in attributes},
            "score": self.task.score_key,
            "differences": list(map(to_record, self.differences)),
            "losses": list(map(to_record, self.losses)),
        }

    def _describe_differences(self, differences: Mapping[str, FeatureDifference]) -> str:
        phrases = []
        for statistic, trait in DESCRIPTORS.items():
            result = differences[statistic]
            is_significant = result.beyond_pitch if trait.pitch_dependent else result.clear
            if is_significant and not (statistic == LOUDNESS and self.one_level):
                phrases.append(trait.describe_difference(result.difference, result.mean))
        if any(phrases):
            return _join_phrases([phrase for phrase in phrases if phrase])
        significant_count = sum(result.clear for result in differences.values())
        if significant_count:
            return f"no trait stands out, but it differs clearly in {format_count(significant_count, 'statistic')}"
        if all(np.isnan(result.p) for result in differences.values()):
            return f"too few {self.units} to compare it with {self.against}"
        return "no clear difference"

    def _describe_losses(self, losses: Sequence[AblationResult]) -> str:
        if all(np.isnan(result.p) for result in losses):
            return f"too few {self.units} were tested to tell"
        changes: dict[str, list[str]] = {}
        for result in sorted(losses, key=lambda result: -result.loss):
            if result.clear:
                change = f"{result.group} (by {self.task.format_score(abs(result.loss))})"
                changes.setdefault("falls" if result.loss > 0 else "rises", []).append(change)
        clauses = [f"{self.task.score_name} {verb} without {_join_phrases(groups)}" for verb, groups in changes.items()]
        return "; ".join(clauses) or "no clear loss without any one group"

    def _format_headline(self) -> str:
        return f"{self.corpus}, against {self.against}. {'; '.join(self.sentences)}"

    def _build_tables(self) -> dict[str, Records]:
        differences = [asdict(result) for result in self.differences]
        traits = [record for record in differences if record["statistic"] in DESCRIPTORS]
        return {"traits": traits, "differences": differences, "losses": [asdict(result) for result in self.losses]}


def to_record(result: FeatureDifference | AblationResult) -> dict[str, Any]:
    """Return the fields of `result`, with None for NaN."""
    fields = asdict(result)
    return fields | {name: None for name, value in fields.items() if isinstance(value, float) and np.isnan(value)}


def explain_run(run: Run, audio: Path | None, resources: Resources) -> Explanation:
    recipe, utterances = load_stored_recipe(run.recipe), locate_audio(run.utterances, audio)
    groups = ResamplingGroups.from_utterances(utterances)
    with limit_blas_threads():
        contrasts = CONTRAST_BUILDERS[run.task.kind](run.task.names, run.all_y_true, groups.speaker_indices)
        differences = estimate_contrasts(measure_statistics(utterances, run.recipe, resources), contrasts, groups)
        skip_reason = _get_ablation_skip_reason(run, recipe)
        losses = [] if skip_reason else run_ablations(run, recipe, utterances, resources)
    use_notes = [skip_reason] if skip_reason else _list_ablation_notes(run, recipe)
    one_level = is_level_normalized(utterances)
    return Explanation(run.corpus, run.task, groups.name, differences, one_level, losses, use_notes, run.confounds)


def _get_ablation_skip_reason(run: Run, recipe: Recipe) -> str:
    if not any(len(fold.train) for fold in run.folds):
        return "This run scored a saved model, which cannot be retrained without a feature group."
    if not any(map(supports_ablation, recipe.recognizers.values())):
        return (
            f"No recognizer of '{recipe.name}' takes the 85 statistics, and their features cannot be split by group. "
            "For an ablation, explain a run of a recipe with the extractor 'prosody', such as classic."
        )
    return ""


def _list_ablation_notes(run: Run, recipe: Recipe) -> list[str]:
    ablated = {name: recognizer for name, recognizer in recipe.recognizers.items() if supports_ablation(recognizer)}
    remaining = [name for name in run.recognizers if name not in ablated]
    notes = [_CORRELATED_GROUPS_NOTE]
    if any(recognizer.chain[0].options["normalize_level"] for recognizer in ablated.values()):
        notes.append("The recipe normalises each utterance's level, so intensity is not loudness but its contour.")
    if remaining:
        notes.append(
            f"Not tested: {format_list(remaining)}. Their features mix all the groups, "
            "so these losses apply neither to "
            "them nor to a fusion that includes them."
        )
    return notes


def _join_phrases(phrases: Sequence[str]) -> str:
    *leading, last = phrases
    return f"{', '.join(leading)} and {last}" if leading else last
