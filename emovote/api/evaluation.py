"""Cross-validation of a recipe, hyperparameter sweeps, and the scoring of a saved model."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from emovote.api.arguments import to_source_list
from emovote.api.experiment_setup import ExperimentSetup
from emovote.api.options import (
    CORPUS_OPTIONS,
    EXPERIMENT_OPTIONS,
    SAVED_MODEL_OPTIONS,
    ExperimentOptions,
    PathLike,
    add_option_docs,
)
from emovote.api.prediction import resolve_model
from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.options import create_options, get_option_specs
from emovote.core.storage.output_guard import OutputGuard
from emovote.core.storage.output_paths import reject_empty_paths
from emovote.corpus.records import CorpusSource
from emovote.evaluation.cross_validation import FoldResult, cross_validate
from emovote.evaluation.experiment import prepare_experiment
from emovote.evaluation.run import Run
from emovote.evaluation.saved_model import evaluate_saved_model
from emovote.evaluation.splits import NO_SPLIT, SPLITS
from emovote.inference.baseline.reference import Reference
from emovote.inference.formatting import make_formatter
from emovote.inference.model import Model, with_resolved_baseline
from emovote.inference.options import AUTO_BASELINE, BaselineSource, PredictionOptions, PriorSource
from emovote.pipeline.resources import Resources, open_resources
from emovote.recipes.loading import RecipeSource
from emovote.report.analysis_writers import SWEEP_CONTENTS, write_sweep
from emovote.report.run.writer import RUN_CONTENTS, write_run

log = logging.getLogger(__name__)

_TRAINING_OPTIONS = get_option_specs(ExperimentOptions, "config", "base", "overrides", "split", "folds")
_MAX_DIRECTORY_NAME_LENGTH = 60


@add_option_docs(SAVED_MODEL_OPTIONS | EXPERIMENT_OPTIONS | CORPUS_OPTIONS)
def evaluate(
    corpus: CorpusSource | Sequence[CorpusSource],
    out: PathLike | None = None,
    *,
    repeats: int = 1,
    test: CorpusSource | None = None,
    embed_audio: bool = False,
    model: Model | PathLike | None = None,
    prior: PriorSource | None = None,
    baseline: BaselineSource = AUTO_BASELINE,
    config: RecipeSource | None = None,
    base: Model | PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    pause: float | None = None,
    split: str | None = None,
    folds: int = 5,
    seed: int = 0,
    jobs: int | None = None,
    device: str = "auto",
    scheduler: str | None = None,
    overwrite: bool = False,
    label: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    rater: str | None = None,
    group: str | None = None,
    classes: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    merge: Mapping[str, str] | None = None,
    speaker: str | None = None,
    pattern: str | None = None,
    file_column: str | None = None,
    audio: PathLike | None = None,
    exclude: str | Sequence[str] | None = None,
    ignore_columns: str | Sequence[str] | None = None,
    table: str | Sequence[str] | None = None,
    tier: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    first_channel: int | None = None,
) -> Run:
    """Cross-validate a recipe, or score a saved model.

    Parameters
    ----------
    corpus : path, DataFrame or a sequence of them
        A directory, a table, a corpus.toml or the name of a corpus to download. Several are pooled.
    out : path, optional
        A directory for the run and its report.
    repeats : int
        The number of repetitions, with seeds that count up from `seed`.
    test : path or DataFrame, optional
        Train on all of `corpus` and test on this corpus, instead of cross-validating.
    embed_audio : bool
        Embed the audio of the listed errors in the report, which otherwise links to it.
    model : Model or path, optional
        Score this model, or "built-in", and train nothing. `classes` then also limits its predictions. Only this
        mode takes `prior` and `baseline`.

    Returns
    -------
    Run
        The test predictions of every fold, and their `metrics`.
    """
    arguments = dict(locals())
    setup = _create_setup(corpus, test, repeats, arguments)
    with setup.create_directory_guard(out, RUN_CONTENTS) as guard, setup.open_resources() as resources:
        _validate_mode(arguments)
        if model is None:
            (run,) = _evaluate_variants([{}], setup, resources, guard, has_test_corpus=test is not None)
        else:
            options = create_options(PredictionOptions, arguments)
            run = _score_saved_model(model, options, setup, resources, guard)
        if out:
            _save_run(run, Path(out), guard, embed_audio)
    return run


@add_option_docs(EXPERIMENT_OPTIONS | CORPUS_OPTIONS)
def sweep(
    corpus: CorpusSource | Sequence[CorpusSource],
    key: str,
    values: Sequence[Any],
    out: PathLike | None = None,
    *,
    repeats: int = 1,
    test: CorpusSource | None = None,
    config: RecipeSource | None = None,
    base: Model | PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    pause: float | None = None,
    split: str | None = None,
    folds: int = 5,
    seed: int = 0,
    jobs: int | None = None,
    device: str = "auto",
    scheduler: str | None = None,
    overwrite: bool = False,
    label: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    rater: str | None = None,
    group: str | None = None,
    classes: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    merge: Mapping[str, str] | None = None,
    speaker: str | None = None,
    pattern: str | None = None,
    file_column: str | None = None,
    audio: PathLike | None = None,
    exclude: str | Sequence[str] | None = None,
    ignore_columns: str | Sequence[str] | None = None,
    table: str | Sequence[str] | None = None,
    tier: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    first_channel: int | None = None,
) -> dict[str, Run]:
    """Evaluate a recipe with each value of one key. Only the recognizers that the key affects are refitted.

    The highest test score has an optimistic bias, so confirm a choice on other data.

    Parameters
    ----------
    corpus : path, DataFrame or a sequence of them
        As for `evaluate`.
    key : str
        A dotted key of the recipe, such as "inner_folds".
    values : sequence
        The values to evaluate.
    out : path, optional
        A directory for the runs, their table and their plot.
    repeats : int
        The number of repetitions, with seeds that count up from `seed`.
    test : path or DataFrame, optional
        Train on all of `corpus` and test on this corpus, instead of cross-validating.

    Returns
    -------
    dict of str to Run
        The run of each value, by `str(value)`.
    """
    setup = _create_setup(corpus, test, repeats, dict(locals()))
    variants = {str(value): {key: value} for value in values}
    if not variants:
        raise EmovoteError(f"A sweep needs values, but none were given for '{key}'.")
    directories = [_format_directory_name(position, value) for position, value in enumerate(variants, 1)]
    contents = [*SWEEP_CONTENTS, *(f"{directory}/{name}" for directory in directories for name in RUN_CONTENTS)]
    with setup.create_directory_guard(out, contents) as guard, setup.open_resources() as resources:
        results = _evaluate_variants(list(variants.values()), setup, resources, guard, has_test_corpus=test is not None)
        runs = dict(zip(variants, results, strict=True))
        if out:
            _save_sweep(key, runs, directories, Path(out), guard)
    return runs


@add_option_docs(get_option_specs(ExperimentOptions, "jobs", "overwrite"))
def demo(out: PathLike | None = None, *, jobs: int | None = None, overwrite: bool = False) -> Run:
    """Cross-validate the recipe `paper-ann` on a small synthetic corpus, offline.

    Parameters
    ----------
    out : path, optional
        A directory for the run. By default the run replaces the previous one in the cache directory.

    Returns
    -------
    Run
        The run. Its scores say nothing about real speech.
    """
    from emovote.corpus.datasets.synthetic import SYNTHETIC_NOTICE, make_synthetic_corpus

    reject_empty_paths(out=out)
    with open_resources(jobs) as resources:
        directory, overwrite = (Path(out), overwrite) if out else (resources.cache.root / "demo-run", True)
        with OutputGuard(directories=[directory], names=RUN_CONTENTS, overwrite=overwrite) as guard:
            run = evaluate(make_synthetic_corpus(resources.cache.download_directory), config="paper-ann", jobs=jobs)
            run.notes.insert(0, SYNTHETIC_NOTICE)
            _save_run(run, directory, guard)
    return run


def _create_setup(
    corpus: CorpusSource | Sequence[CorpusSource], test: CorpusSource | None, repeats: int, arguments: Mapping[str, Any]
) -> ExperimentSetup:
    """Create the setup, whose last source is `test` if there is one."""
    return ExperimentSetup([*to_source_list(corpus), *([] if test is None else [test])], arguments, repeats)


def _validate_mode(arguments: Mapping[str, Any]) -> None:
    """Reject the arguments of `evaluate` that have no effect with `model`, or without it."""
    if arguments["model"] is None:
        defaults = {name: spec.default for name, spec in SAVED_MODEL_OPTIONS.items()}
        message = "`{}` is for a saved model, so it needs `model`."
    else:
        defaults = {name: spec.default for name, spec in _TRAINING_OPTIONS.items()} | {"test": None, "repeats": 1}
        message = "`model` scores a saved model and trains nothing, so it takes no `{}`."
    for name, default in defaults.items():
        value = arguments[name]
        if value is not None and not (isinstance(value, str | int) and value == default):
            raise EmovoteError(message.format(name))


def _score_saved_model(
    source: Model | PathLike,
    options: PredictionOptions,
    setup: ExperimentSetup,
    resources: Resources,
    guard: OutputGuard,
) -> Run:
    if len(setup.sources) > 1:
        raise EmovoteError(f"`model` scores one corpus at a time; got {len(setup.sources)}.")
    model = resolve_model(source, setup.options.jobs, setup.options.device)
    stored = model.stored.with_overrides(setup.pause_override)
    make_formatter(stored, replace(options, baseline=AUTO_BASELINE))  # validates the options before a download
    guard.validate_paths([model.path])
    setup.corpus_options = stored.fitted.task.corpus_options | setup.corpus_options
    (corpus,) = setup.read_corpora(resources, guard)
    options = with_resolved_baseline(options, corpus.utterances)
    reference = options.baseline if isinstance(options.baseline, Reference) else None
    guard.validate_paths(reference.files if reference else [])
    aggregator = model.with_resources(resources).make_aggregator(corpus.utterances, options)
    return evaluate_saved_model(stored, model.name, aggregator, corpus, resources)


def _evaluate_variants(
    variants: Sequence[Mapping[str, Any]],
    setup: ExperimentSetup,
    resources: Resources,
    guard: OutputGuard,
    *,
    has_test_corpus: bool,
) -> list[Run]:
    """Return one run per mapping of recipe overrides. Each reuses the previous run's unchanged recognizers."""
    protocol = setup.protocol
    if protocol.split == NO_SPLIT:
        raise make_unknown_name_error("split", NO_SPLIT, SPLITS)
    if has_test_corpus and protocol.split not in (None, "speaker"):
        raise EmovoteError("`test` trains on all of one corpus and tests on another, so it takes no `split`.")
    corpora = setup.read_corpora(resources, guard)
    recipes = setup.load_recipes(corpora, resources, variants)
    test_corpus = corpora.pop() if has_test_corpus else None
    runs = []
    results_by_repeat: list[list[FoldResult]] = [[] for _ in protocol.seeds]
    for position, recipe in enumerate(recipes, 1):
        if len(recipes) > 1:
            log.info("Value %d of %d.", position, len(recipes))
        experiment = prepare_experiment(corpora, recipe, resources, protocol, test_corpus, base=setup.base)
        for index, repeat in enumerate(experiment.list_repeats()):
            if protocol.repeats > 1:
                log.info("Repeat %d of %d.", index + 1, protocol.repeats)
            results_by_repeat[index] = cross_validate(repeat.problem, repeat.split, results_by_repeat[index])
        runs.append(experiment.build_run(*results_by_repeat))
    return runs


def _save_run(run: Run, out: Path, guard: OutputGuard, embed_audio: bool = False) -> None:
    run.path = out
    with guard.stage_directory(out) as staging:
        write_run(run, staging, embed_audio=embed_audio)


def _format_directory_name(position: int, value: str) -> str:
    return f"{position}_" + re.sub(r"[^\w.-]+", "-", value).strip("-.")[:_MAX_DIRECTORY_NAME_LENGTH]


def _save_sweep(key: str, runs: dict[str, Run], directories: Sequence[str], out: Path, guard: OutputGuard) -> None:
    with guard.stage_directory(out) as staging:
        for directory, run in zip(directories, runs.values(), strict=True):
            (staging / directory).mkdir()
            run.path = out / directory
            write_run(run, staging / directory)
        write_sweep(key, runs, staging)
