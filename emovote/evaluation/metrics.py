"""Metrics of a run: the content of `metrics.json`, and the summaries that `select`, `compare` and `matrix` report.

They include no timings and no output paths, so one seed gives one file.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from emovote.core.folds import group_indices_by_value
from emovote.core.probability import REJECTED
from emovote.evaluation.held_out_votes import Fold, HeldOutVotes, serialize_issue
from emovote.fusion.window_voting import WINDOW_RULES, fuse_windows
from emovote.tasks.base import Scores, Task
from emovote.tasks.classification.metrics import compute_classification_metrics

_SPREAD_KEYS = ("repeat_deviation", "fold_mean", "fold_deviation")


def compute_run_metrics(run: HeldOutVotes) -> dict[str, Any]:
    task, decision_outputs = run.task, run.get_outputs(run.fusions[0])
    systems = {name: _score_repeats(run, get_outputs_by_repeat(run, name)) for name in run.systems}
    by_repeat = [_compute_main_scores(repeat, repeat.get_outputs(run.fusions[0])) for repeat in run.repeats]
    return {
        "corpus": run.corpus,
        "recipe": run.recipe["name"],
        "seed": run.seed,
        "split": run.split,
        "confounds": run.confounds,
        "notes": run.notes,
        task.names_key: task.names,
        "utterances": len(run.test_utterances),
        "refused": len(run.refusals),
        "decision": run.fusions[0],
        "rules": run.rules,
        **_reduce_scores(by_repeat, _compute_mean),
        f"{task.score_key}_deviation": _reduce_scores(by_repeat, _compute_std)[task.score_key],
        "repeats": [{"seed": repeat.seed, **scores} for repeat, scores in zip(run.repeats, by_repeat, strict=True)],
        "dev": _score_dev_set(replace(run, folds=[run.dev], later_folds=[])) if run.dev else None,
        "interval_over": run.resampling_unit,
        "systems": systems,
        **{f"by_{key}": _score_by_attribute(run, key, decision_outputs) for key in ("speaker", "gender", "corpus")},
        **task.compute_calibration_metrics(run.y_true, decision_outputs, run.interval_half_widths),
        "segment_voting": {name: _score_window_voting(run, name) for name in run.folds[0].segments},
        "kept_features": {name: _compute_feature_frequencies(run, name) for name in run.folds[0].kept},
        "folds": [_describe_fold(run, fold) for fold in run.folds],
        "left_out": [serialize_issue(issue) for issue in run.left_out],
    }


def score_system(run: HeldOutVotes, outputs: np.ndarray) -> Scores:
    """Score one repeat's `outputs`, pooled and per fold. A rejected utterance counts as an error."""
    rows = group_indices_by_value(run.fold_names)
    by_fold = [_compute_main_scores(run, outputs, rows[fold.name]) for fold in run.folds]
    return run.task.compute_metrics(run.y_true, outputs, run.resampling_groups) | {
        "fold_mean": _reduce_scores(by_fold, _compute_mean),
        "fold_deviation": _reduce_scores(by_fold, _compute_std),
        f"fold_{run.task.score_key}": [scores[run.task.score_key] for scores in by_fold],
    }


def _score_repeats(run: HeldOutVotes, outputs: Sequence[np.ndarray]) -> Scores:
    """Score the first repeat's `outputs`, and with several repeats add their mean, interval and standard deviation.

    The interval is over speakers, each averaged over the repeats, so that repeats add no speakers.
    """
    scores = score_system(run, outputs[0])
    if len(outputs) == 1:
        return scores
    by_repeat = [
        _compute_main_scores(repeat, repeat_outputs)
        for repeat, repeat_outputs in zip(run.repeats, outputs, strict=True)
    ]
    return scores | {
        "repeat_mean": _reduce_scores(by_repeat, _compute_mean),
        "repeat_deviation": _reduce_scores(by_repeat, _compute_std),
        "repeat_interval": run.task.compute_interval_from_statistics(run.average_statistics(outputs)),
    }


def _compute_main_scores(run: HeldOutVotes, outputs: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Scores:
    return run.task.compute_summary_metrics(run.y_true[rows], outputs[rows])


def _reduce_scores(scores: Sequence[Any], reducer: Callable[[list[float]], float | None]) -> Any:
    """Reduce each score over folds or repeats, keeping the nested structure."""
    if isinstance(scores[0], dict):
        return {key: _reduce_scores([entry[key] for entry in scores], reducer) for key in scores[0]}
    return reducer([score for score in scores if score is not None])


def _compute_mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None


def _compute_std(values: list[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def _score_dev_set(dev: HeldOutVotes) -> Scores:
    outputs = dev.get_outputs(dev.fusions[0])
    interval = dev.task.compute_confidence_interval(dev.y_true, outputs, dev.resampling_groups)
    return _compute_main_scores(dev, outputs) | {
        f"{dev.task.score_key}_interval": interval,
        "utterances": len(dev.test_utterances),
    }


def _score_by_attribute(run: HeldOutVotes, attribute: str, outputs: np.ndarray) -> dict[str, Scores]:
    groups = group_indices_by_value([getattr(utterance, attribute) for utterance in run.test_utterances])
    return {
        value: _compute_main_scores(run, outputs, rows) | {"count": len(rows)}
        for value, rows in groups.items()
        if value
    }


def _score_window_voting(run: HeldOutVotes, name: str) -> dict[str, Scores]:
    """Score one CNN per window ("without") and under each voting rule, as in the CNN paper's Table VII."""
    counts = np.concatenate([fold.segments[name]["counts"] for fold in run.folds])
    window_probabilities = np.concatenate([fold.segments[name]["probabilities"] for fold in run.folds])
    labels = np.concatenate([run.all_y_true[fold.test] for fold in run.folds])
    scores = {
        "without": compute_classification_metrics(
            np.repeat(labels, counts), window_probabilities.argmax(1), run.classes
        )
    }
    has_windows = counts > 0
    by_utterance = np.split(window_probabilities, np.cumsum(counts[has_windows])[:-1])
    for voting in WINDOW_RULES:
        y_pred = np.full(len(labels), REJECTED)
        y_pred[has_windows] = fuse_windows(by_utterance, voting).argmax(1)
        scores[voting] = compute_classification_metrics(labels, y_pred, run.classes)
    return scores


def _compute_feature_frequencies(run: HeldOutVotes, name: str) -> dict[str, float]:
    """Return the fraction of all folds and repeats that selected each feature, in descending order."""
    folds = [fold for repeat in run.repeats for fold in repeat.folds]
    counts = Counter(feature for fold in folds for feature in fold.kept[name])
    return {feature: count / len(folds) for feature, count in counts.most_common()}


def _describe_fold(run: HeldOutVotes, fold: Fold) -> dict[str, Any]:
    return {
        "name": fold.name,
        "training": len(fold.train),
        "test": len(fold.test),
        "test_speakers": sorted({run.utterances[row].speaker for row in fold.test} - {""}),
        "best_single": run.find_best_recognizer(fold),
        "panels": fold.panels,
    }


def get_outputs_by_repeat(run: HeldOutVotes, system: str) -> list[np.ndarray]:
    return [repeat.get_outputs(system) for repeat in run.repeats]


def summarize_scores(run: HeldOutVotes, outputs: Sequence[np.ndarray]) -> Scores:
    """Return the main scores of each repeat's `outputs`, with their interval and their spread over folds or seeds.

    With repeats the scores are means, and nothing that describes only the first seed is included.
    """
    scores = _score_repeats(run, outputs)
    interval_key = f"{run.task.score_key}_interval"
    if run.later_folds:
        return scores["repeat_mean"] | {interval_key: scores["repeat_interval"]} | _filter_by_prefix("repeat_", scores)
    return {key: scores[key] for key in (*scores["fold_mean"], interval_key)} | _filter_by_prefix("fold_", scores)


def make_score_record(task: Task, scores: Scores) -> dict[str, Any]:
    """Flatten a summary, or a system's entry in `metrics.json`, into one row. With repeats, scores are means."""
    key = task.score_key
    main_scores = scores.get("repeat_mean") or {measure: scores[measure] for measure in scores["fold_mean"]}
    low, high = scores.get("repeat_interval") or scores[f"{key}_interval"]
    spreads = {spread: scores[spread][key] for spread in _SPREAD_KEYS if spread in scores}
    return {key: main_scores[key], "low": low, "high": high} | flatten_scores(main_scores) | spreads


def compute_fold_means(run: HeldOutVotes, system: str) -> dict[str, float]:
    """Return the flattened per-fold scores of `system`, averaged over the folds and then over the repeats."""
    by_repeat = [
        flatten_scores(score_system(repeat, repeat.get_outputs(system))["fold_mean"]) for repeat in run.repeats
    ]
    return {key: fmean(means[key] for means in by_repeat) for key in by_repeat[0]}


def flatten_scores(scores: Scores) -> dict[str, Any]:
    """Expand each per-target score into one column per target."""
    flat: dict[str, Any] = {}
    for key, value in scores.items():
        flat |= (
            {f"{key}_{name}": target_score for name, target_score in value.items()}
            if isinstance(value, dict)
            else {key: value}
        )
    return flat


def _filter_by_prefix(prefix: str, scores: Scores) -> Scores:
    return {key: value for key, value in scores.items() if key.startswith(prefix)}
