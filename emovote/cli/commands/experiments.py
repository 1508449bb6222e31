"""The commands that fit a recipe: `demo`, `evaluate`, `sweep`, `train` and `matrix`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, echo

from emovote import api
from emovote.api.options import CORPUS_OPTIONS, EXPERIMENT_OPTIONS, SAVED_MODEL_OPTIONS, ExperimentOptions
from emovote.cli.options import CorporaArgument, JsonOption, add_options, parse_sweep_values
from emovote.cli.terminal import log_to_stderr, print_items, print_json
from emovote.core.options import get_option_specs

if TYPE_CHECKING:
    from emovote.evaluation.cross_corpus.matrix import Matrix
    from emovote.evaluation.run import Run
    from emovote.inference.model import Model

RepeatsOption = Annotated[
    int, Option(metavar="N", help="Run the experiment N times, with seeds that count up from --seed.")
]
TestOption = Annotated[str | None, Option(metavar="CORPUS", help="Test on this corpus instead of cross-validating.")]


@add_options(get_option_specs(ExperimentOptions, "jobs", "overwrite"))
def run_demo(
    out: Annotated[Path | None, Option(metavar="RUN", help="A directory for the run; in the cache by default.")] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Run the ANN paper's experiment on synthetic speech, offline."""
    with log_to_stderr():
        run = api.demo(out, **options)
    _print_run(run, as_json)
    echo("\nNow on real speech:\n  emovote evaluate emodb --config paper-ann --out runs/emodb", err=as_json)


@add_options(SAVED_MODEL_OPTIONS | EXPERIMENT_OPTIONS | CORPUS_OPTIONS)
def run_evaluate(
    corpora: CorporaArgument,
    out: Annotated[Path, Option(metavar="RUN", help="A directory for the run.")],
    repeats: RepeatsOption = 1,
    test: TestOption = None,
    embed_audio: Annotated[
        bool, Option("--embed-audio", help="Embed the audio of the listed errors in report.html.")
    ] = False,
    as_json: JsonOption = False,
    model: Annotated[
        Path | None, Option(metavar="FILE", help="Score this model file, or 'built-in', and train nothing.")
    ] = None,
    **options: Any,
) -> None:
    """Cross-validate a recipe, or score a saved model."""
    with log_to_stderr():
        run = api.evaluate(corpora, out, repeats=repeats, test=test, model=model, embed_audio=embed_audio, **options)
    _print_run(run, as_json)


def _print_run(run: "Run", as_json: bool) -> None:
    from emovote.report.headline import format_confound_warnings, format_dev_summary
    from emovote.report.run.tables import build_terminal_tables

    if as_json:
        print_json(run.metrics)
        return
    counts = (
        f"{len(run.test_utterances)} utterances tested, {len(run.task.count_targets(run.y_true))} {run.task.names_key}"
    )
    exclusions = f"; {len(run.left_out)} left out, listed in the report" if run.left_out else ""
    print_items(
        f"{run.recipe['name']} on {run.corpus}: {counts}{exclusions}",
        f"Split: {run.split['words']}.",
        *format_confound_warnings(run.metrics["confounds"]),
        *run.notes,
        *build_terminal_tables(run),
    )
    if run.metrics["dev"]:
        print_items(f"\n{format_dev_summary(run)}")
    print_items(f"\nReport: {Path(run.path or '', 'report.html')}")


@add_options(EXPERIMENT_OPTIONS | CORPUS_OPTIONS)
def run_sweep(
    corpora: CorporaArgument,
    vary: Annotated[str, Option(metavar="KEY=V1,V2", help="A key of the recipe, and the values to evaluate.")],
    out: Annotated[Path, Option(metavar="DIR", help="A directory for the runs, their table and their plot.")],
    repeats: RepeatsOption = 1,
    test: TestOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Evaluate a recipe with several values of one hyperparameter."""
    key, values = parse_sweep_values(vary)
    with log_to_stderr():
        runs = api.sweep(corpora, key, values, out, repeats=repeats, test=test, **options)
    if as_json:
        print_json({"key": key, "runs": {value: run.metrics for value, run in runs.items()}})
    else:
        _print_sweep(key, runs, out)


def _print_sweep(key: str, runs: dict[str, "Run"], output_directory: Path) -> None:
    from emovote.report.analysis_tables import build_sweep_table
    from emovote.report.headline import format_confound_warnings

    first_run = next(iter(runs.values()))
    print_items(
        f"Split: {first_run.split['words']}.",
        *format_confound_warnings(first_run.metrics["confounds"]),
        build_sweep_table(key, runs),
        "\nThese are test scores, so the highest has an optimistic bias. Confirm a choice on other data.",
        f"Plot: {output_directory / 'sweep.png'}",
    )


@add_options(EXPERIMENT_OPTIONS | CORPUS_OPTIONS)
def run_train(
    corpora: CorporaArgument,
    out: Annotated[Path, Option(metavar="MODEL", help="A file for the model.")],
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Train a recipe on one or more corpora, and save the model.

    The model also gets a cross-validated score. --split affects only that score, and --split none skips it.
    """
    with log_to_stderr():
        model = api.train(corpora, out, **options)
    if as_json:
        print_json(model.card)
    else:
        _print_model(model, out)


def _print_model(model: "Model", path: Path) -> None:
    from emovote.report.headline import format_confound_warnings

    task, scores = model.fitted.task, model.card["cross_validation"]
    counts = ", ".join(f"{name} ({count})" for name, count in model.card["utterances"].items())
    print_items(f"Trained {model.fitted.recipe.name} on these utterances: {counts}.")
    if scores:
        lower, upper = map(task.format_score, scores[f"{task.score_key}_interval"])
        score = task.format_score(scores[task.score_key])
        print_items(f"Cross-validated {task.score_name} {score} ({lower} to {upper}): {scores['split']}.")
    else:
        print_items("It was not scored.")
    print_items(
        *format_confound_warnings(model.card["confounds"]), f"Model: {path} ({path.stat().st_size / 2**20:.1f} MB)"
    )


@add_options(EXPERIMENT_OPTIONS | CORPUS_OPTIONS)
def run_matrix(
    corpora: CorporaArgument,
    out: Annotated[Path, Option(metavar="DIR", help="A directory for the tables and the heat map.")],
    repeats: RepeatsOption = 1,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Evaluate across corpora: train on each, test on each.

    Each corpus is also tested after training on all the others. --split and --folds set the cross-validation of the
    diagonal.
    """
    with log_to_stderr():
        matrix = api.matrix(corpora, out, repeats=repeats, **options)
    if as_json:
        print_json(matrix.as_json())
    else:
        _print_matrix(matrix, out)


def _print_matrix(matrix: "Matrix", output_directory: Path) -> None:
    from emovote.report.cross_corpus_tables import (
        build_cells_table,
        build_grid_table,
        format_cell_notes,
        format_marker_legend,
    )
    from emovote.report.headline import format_confound_warnings

    print_items(
        *format_confound_warnings(matrix.confounds),
        *matrix.notes,
        *format_cell_notes(matrix),
        build_cells_table(matrix),
        build_grid_table(matrix),
        *format_marker_legend(matrix),
        f"\nHeat map: {output_directory / 'matrix.png'}",
    )
