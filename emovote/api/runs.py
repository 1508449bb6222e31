"""Analysis of saved runs: voter selection, comparison and explanation."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from emovote.analysis.comparison import Comparison, compare_runs
from emovote.analysis.external_predictions import load_external_run
from emovote.analysis.selection import Selection, select_voters
from emovote.api.options import ExperimentOptions, PathLike, add_option_docs
from emovote.core.errors import EmovoteError
from emovote.core.options import get_option_specs
from emovote.core.storage.output_guard import OutputGuard
from emovote.core.storage.output_paths import reject_empty_paths
from emovote.evaluation import run_file
from emovote.evaluation.run import Run
from emovote.report.analysis_writers import COMPARISON_CONTENTS, SELECTION_CONTENTS, write_comparison, write_selection

if TYPE_CHECKING:
    from emovote.analysis.explanation.explainer import Explanation


def load_run(path: PathLike) -> Run:
    """Load a saved run.

    Parameters
    ----------
    path : path
        A directory that `evaluate` of any release wrote.

    Returns
    -------
    Run
        The test predictions of every fold, and their `metrics`.
    """
    return run_file.load_run(path)


@add_option_docs(get_option_specs(ExperimentOptions, "overwrite"))
def select(
    run: Run | PathLike,
    out: PathLike | None = None,
    *,
    rule: str | None = None,
    weights: str | None = None,
    tables: PathLike | None = None,
    overwrite: bool = False,
) -> Selection:
    """Select the subset of a run's recognizers that should vote, on out-of-fold predictions.

    Parameters
    ----------
    run : Run or path
        A run, or its directory.
    out : path, optional
        A file for the recipe of the selected voters.
    rule : str, optional
        The fusion rule. By default, that of the run's deciding fusion.
    weights : {"equal", "accuracy", "log-odds", "fitted"}, optional
        How the voters are weighted.
    tables : path, optional
        A directory for the tables, as CSV and LaTeX.

    Returns
    -------
    Selection
        The selected `voters`, and the nested cross-validation `score` of selecting them.
    """
    run = _resolve_run(run)
    with OutputGuard(
        files=[out], directories=[tables], names=SELECTION_CONTENTS, inputs=[run.path], overwrite=overwrite
    ) as guard:
        selection = select_voters(run, rule, weights)
        if tables:
            with guard.stage_directory(Path(tables)) as staging:
                write_selection(selection, staging)
        if out:
            guard.write_file(Path(out), lambda path: _write_recipe(run, selection, path))
    return selection


@add_option_docs(get_option_specs(ExperimentOptions, "overwrite"))
def compare(
    *runs: Run | PathLike,
    pairs: Sequence[tuple[str, str]] = (),
    rules: Sequence[str] = (),
    voters: Sequence[str] = (),
    tables: PathLike | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Compare the systems of one or more runs, with paired significance tests.

    Parameters
    ----------
    *runs : Run or path
        Runs or their directories. Besides one run, a path may be a table of an external system's predictions.
    pairs : sequence of (str, str)
        The pairs of systems to test.
    rules : sequence of str
        The fusion rules under which to fuse the recognizers. By default, all.
    voters : sequence of str
        The recognizers to fuse; `*` is a wildcard. By default, all.
    tables : path, optional
        A directory for the tables, as CSV and LaTeX.

    Returns
    -------
    Comparison
        The scores of the `systems`, and the tested `differences`.
    """
    if not runs:
        raise EmovoteError("Name at least one run to compare.")
    inputs = [source.path if isinstance(source, Run) else source for source in runs]
    with OutputGuard(directories=[tables], names=COMPARISON_CONTENTS, inputs=inputs, overwrite=overwrite) as guard:
        comparison = compare_runs(_load_named_runs(runs), pairs, rules, voters)
        if tables:
            with guard.stage_directory(Path(tables)) as staging:
                write_comparison(comparison, staging)
    return comparison


@add_option_docs(get_option_specs(ExperimentOptions, "jobs", "overwrite"))
def explain(
    run: Run | PathLike,
    out: PathLike | None = None,
    *,
    audio: PathLike | None = None,
    jobs: int | None = None,
    overwrite: bool = False,
) -> "Explanation":
    """Measure how a run's classes or ratings differ in the 85 prosodic statistics, and which its recognizers use.

    Parameters
    ----------
    run : Run or path
        A run, or its directory. Its recordings are read again.
    out : path, optional
        A directory for the tables and figures.
    audio : path, optional
        The directory of the recordings, if they have moved.

    Returns
    -------
    Explanation
        The differences by class or target, and the feature importances by recognizer.
    """
    from emovote.analysis.explanation.explainer import explain_run
    from emovote.pipeline.resources import open_resources
    from emovote.report.explanation_writer import EXPLANATION_CONTENTS, write_explanation

    reject_empty_paths(audio=audio)
    run = _resolve_run(run)
    guard = OutputGuard(directories=[out], names=EXPLANATION_CONTENTS, inputs=[run.path], overwrite=overwrite)
    with guard, open_resources(jobs) as resources:
        explanation = explain_run(run, None if audio is None else Path(audio), resources)
        if not out:
            return explanation
        with guard.stage_directory(Path(out)) as staging:
            write_explanation(explanation, staging)
    return replace(explanation, path=Path(out))


def _resolve_run(run: Run | PathLike) -> Run:
    reject_empty_paths(run=run)
    return run if isinstance(run, Run) else load_run(run)


def _write_recipe(run: Run, selection: Selection, path: Path) -> None:
    from emovote.recipes.loading import format_recipe, load_stored_recipe, with_voter_subset

    fusion = selection.get_fusion_table()
    description = f"The voters that 'emovote select' chose from {run.recipe['name']} on {run.corpus}."
    recipe = with_voter_subset(
        load_stored_recipe(run.recipe), selection.voters, fusion, name=path.stem, description=description
    )
    path.write_text(format_recipe(recipe), "utf-8")


def _load_named_runs(sources: Sequence[Run | PathLike]) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for source in sorted(sources, key=_is_table):
        if isinstance(source, Run):
            run, name = source, source.path.name if source.path else source.recipe["name"]
        elif _is_table(source) and runs:
            run, name = load_external_run(Path(source), next(iter(runs.values()))), Path(source).stem
        else:
            run, name = load_run(source), Path(os.path.abspath(source)).name  # noqa: PTH100
        runs[f"{name}-{len(runs) + 1}" if name in runs else name] = run
    return runs


def _is_table(source: Run | PathLike) -> bool:
    return not isinstance(source, Run) and Path(source).is_file()
