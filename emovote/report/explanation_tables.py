"""The text and tables of `explain`, for the terminal and for its output directory."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from emovote.analysis.explanation.differences import FeatureDifference
from emovote.analysis.explanation.explainer import Explanation
from emovote.analysis.explanation.prosodic_statistics import DESCRIPTORS, get_unit
from emovote.report.headline import format_confound_warnings
from emovote.report.tables import Table

_MAX_EFFECTS_PER_CLASS = 3
_SIGNIFICANCE_LEGEND = "* p < 0.05, corrected for multiple comparisons"


def format_description_lines(explanation: Explanation) -> list[str]:
    scope = ", within each speaker" if explanation.units == "speakers" else ""
    return [
        f"DESCRIPTION: how the recordings differ from {explanation.against}{scope}. No recognizer is involved.",
        *(f"  {sentence}" for sentence in explanation.sentences),
        *explanation.notes,
        *format_confound_warnings(explanation.confounds),
    ]


def format_ablation_lines(explanation: Explanation) -> list[str]:
    return [
        "USE (ablation): the test score that a recognizer loses when it is retrained without a group of statistics.",
        *(f"  {sentence}" for sentence in explanation.use_sentences),
        *explanation.use_notes,
    ]


def build_traits_table(explanation: Explanation, columns: slice = slice(None)) -> Table:
    """Tabulate one row per trait. `columns` selects among the classes or targets."""
    differences = dict(list(explanation.differences_by_name.items())[columns])
    rows = []
    for statistic in DESCRIPTORS:
        row: list[FeatureDifference] = [by_statistic[statistic] for by_statistic in differences.values()]
        cells = [_mark_significant(_format_number(difference.difference), difference.clear) for difference in row]
        rows.append([format_trait_heading(statistic), *cells])
    counts = [max(difference.count for difference in by_statistic.values()) for by_statistic in differences.values()]
    rows.append([f"{explanation.units} compared", *map(str, counts)])
    return Table(f"Differences from {explanation.against}; {_SIGNIFICANCE_LEGEND}", ["trait", *differences], rows)


def build_largest_effects_table(explanation: Explanation) -> Table:
    rows: list[list[str]] = []
    for differences in explanation.differences_by_name.values():
        significant = [difference for difference in differences.values() if difference.clear]
        significant.sort(key=lambda difference: -abs(difference.effect))
        rows += map(_format_difference_row, significant[:_MAX_EFFECTS_PER_CLASS])
    title = "The largest significant differences of the 85 statistics; effect sizes are in standard deviations"
    return Table(title, ["of", "statistic", "unit", "difference", "95% interval", "effect"], rows, 3)


def build_ablation_table(explanation: Explanation) -> Table:
    task, rows = explanation.task, []
    format_signed = partial(task.format_score, sign="+")
    for ablation in explanation.losses:
        scores = map(task.format_score, (ablation.score, ablation.without, ablation.alone))
        loss = _mark_significant(format_signed(ablation.loss), ablation.clear)
        interval = _format_interval(ablation.low, ablation.high, format_signed)
        rows.append([ablation.recognizer, ablation.group, *scores, loss, interval])
    title = f"{task.score_name} with all groups, without one, and with that one alone; {_SIGNIFICANCE_LEGEND}"
    return Table(title, ["recognizer", "group", "with all", "without", "alone", "loss", "95% interval"], rows, 2)


def format_trait_heading(statistic: str) -> str:
    return f"{DESCRIPTORS[statistic].title} ({get_unit(statistic)})"


def _format_difference_row(difference: FeatureDifference) -> list[str]:
    value, effect_size = _format_number(difference.difference), f"{difference.effect:+.2f}"
    interval = _format_interval(difference.low, difference.high, _format_number)
    return [difference.name, difference.statistic, difference.unit, value, interval, effect_size]


def _format_number(value: float) -> str:
    """Use three significant digits, because values range from thousandths (jitter) to hundreds (formants)."""
    if math.isnan(value):
        return ""
    return np.format_float_positional(round(value, 4), 3, fractional=False, sign=True, trim="-")


def _mark_significant(text: str, is_significant: bool) -> str:
    return f"{text}*" if is_significant else text


def _format_interval(low: float, high: float, format_bound: Callable[[float], str]) -> str:
    return "none" if math.isnan(low) else f"{format_bound(low)} to {format_bound(high)}"
