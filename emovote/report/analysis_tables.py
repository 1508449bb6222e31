"""The tables of `sweep`, `select` and `compare`."""

from collections.abc import Mapping, Sequence

from emovote.analysis.comparison import Comparison
from emovote.analysis.selection import ALL_VOTERS, SELECTED, Selection
from emovote.analysis.significance import Difference
from emovote.core.text import format_count
from emovote.evaluation.metrics import compute_fold_means, make_score_record
from emovote.evaluation.run import Run
from emovote.report.tables import Record, Table, build_systems_table, format_score_interval, format_scores
from emovote.tasks import Task

_SELECTION_LABELS = {SELECTED: "the selected subset (nested)", ALL_VOTERS: "all recognizers"}


def select_sweep_metrics(task: Task) -> dict[str, str]:
    """Return the secondary metrics of a sweep, as flattened score keys by column heading."""
    if task.kind == "classes":
        return {"accuracy": "accuracy"}
    return {f"CCC {target}": f"ccc_{target}" for target in task.names}


def build_sweep_table(key: str, runs: Mapping[str, Run]) -> Table:
    """Tabulate each system's scores. `runs` maps each value of the recipe key `key` to its run."""
    first_run = next(iter(runs.values()))
    systems = dict.fromkeys(system for run in runs.values() for system in run.systems)
    seeds = f", as the mean of {len(first_run.repeats)} seeds with their SD" if first_run.later_folds else ""
    title = f"{first_run.task.score_name} by {key}{seeds}, then the means of the folds' scores"
    return Table.from_records(title, [_format_sweep_record(system, runs) for system in systems])


def _format_sweep_record(system: str, runs: Mapping[str, Run]) -> Record:
    """Leave the cells of a run empty if it lacks `system`."""
    scores, deviations, fold_means = dict.fromkeys(runs, ""), {}, {}
    for value, run in runs.items():
        if system not in run.systems:
            continue
        task = run.task
        record, means = make_score_record(task, run.metrics["systems"][system]), compute_fold_means(run, system)
        scores[value] = task.format_score(record[task.score_key])
        if run.later_folds:
            deviations[f"SD at {value}"] = task.format_score(record["repeat_deviation"])
        for heading, metric in select_sweep_metrics(task).items():
            fold_means[f"{heading} at {value}"] = task.format_score(means[metric])
    return {"system": system, **scores, **deviations, **fold_means}


def build_subset_sizes_table(selection: Selection) -> Table:
    """Tabulate the best voter subset of each size. An asterisk marks the recommended one."""
    records = []
    for size, subset in enumerate(selection.sizes, 1):
        marker = " *" if subset["voters"] == selection.voters else ""
        record = {"size": f"{size}{marker}", "voters": ", ".join(subset["voters"])}
        record |= format_scores(selection.task, subset)
        records.append(record | {"CPU ms / audio s": f"{1000 * subset['cost']:.1f}"})
    return Table.from_records("The best voter subset of each size, with nested scores", records, text_columns=2)


def build_selection_table(selection: Selection) -> Table:
    systems = {_SELECTION_LABELS.get(name, name): scores for name, scores in selection.systems.items()}
    return build_systems_table(selection.task, systems)


def build_comparison_table(comparison: Comparison) -> Table:
    return build_systems_table(comparison.task, comparison.systems)


def build_differences_table(task: Task, differences: Sequence[Difference]) -> Table:
    rows = [
        [
            f"{difference.first} - {difference.second}",
            difference.verdict,
            task.format_score(difference.difference, "+"),
            format_score_interval(task, difference.interval, "+"),
            f"{difference.p:.3f}" if difference.p >= 0.001 else "<0.001",
        ]
        for difference in differences
    ]
    title = f"Paired permutation tests, corrected for {format_count(len(rows), 'comparison')}"
    return Table(title, ["difference", "verdict", task.score_name, "95% interval", "p"], rows, text_columns=2)
