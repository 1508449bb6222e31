"""Training: of one model to save, and of the models of a cross-corpus matrix."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emovote.api.arguments import to_source_list
from emovote.api.experiment_setup import ExperimentSetup
from emovote.api.options import CORPUS_OPTIONS, EXPERIMENT_OPTIONS, PathLike, add_option_docs
from emovote.core.errors import EmovoteError
from emovote.corpus.records import Corpus, CorpusSource
from emovote.evaluation.experiment import prepare_experiment
from emovote.evaluation.model_card import train_model
from emovote.evaluation.splits import NO_SPLIT
from emovote.inference.model import Model
from emovote.recipes.loading import RecipeSource

if TYPE_CHECKING:
    from emovote.evaluation.cross_corpus.matrix import Matrix

log = logging.getLogger(__name__)

_FOREIGN_FORMAT_BY_SUFFIX = {
    ".onnx": "ONNX",
    ".ort": "ONNX",
    ".pt": "PyTorch",
    ".pth": "PyTorch",
    ".pkl": "pickle",
    ".pickle": "pickle",
    ".joblib": "joblib",
    ".h5": "HDF5",
    ".keras": "Keras",
    ".tflite": "TensorFlow Lite",
    ".mlmodel": "Core ML",
    ".gguf": "GGUF",
}


@add_option_docs(EXPERIMENT_OPTIONS | CORPUS_OPTIONS)
def train(
    corpora: CorpusSource | Sequence[CorpusSource],
    out: PathLike | None = None,
    *,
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
) -> Model:
    """Fit a recipe to one or more corpora.

    `split` affects only the cross-validated score on the model's card, and `split="none"` skips that score. With
    `base`, the result contains the base model.

    Parameters
    ----------
    corpora : path, DataFrame or a sequence of them
        A directory, a table, a corpus.toml or the name of a corpus to download. Several are pooled.
    out : path, optional
        A file for the model.

    Returns
    -------
    Model
        The model, fitted to all usable utterances.
    """
    setup = ExperimentSetup(to_source_list(corpora), dict(locals()))
    _validate_model_suffix(out)
    with setup.create_file_guard(out) as guard, setup.open_resources() as resources:
        loaded_corpora = setup.read_corpora(resources, guard)
        (recipe,), protocol = setup.load_recipes(loaded_corpora, resources), setup.protocol
        if protocol.split is None and not _has_default_split(loaded_corpora):
            log.info('A score needs two named speakers, so there is none. `split="random"` gives one on seen speakers.')
            protocol = replace(protocol, split=NO_SPLIT)
        stored = train_model(prepare_experiment(loaded_corpora, recipe, resources, protocol, base=setup.base))
        model = Model(stored, resources, Path(out) if out else None)
        if out:
            guard.write_file(Path(out), model.save)
    return model


@add_option_docs(EXPERIMENT_OPTIONS | CORPUS_OPTIONS)
def matrix(
    corpora: Sequence[CorpusSource],
    out: PathLike | None = None,
    *,
    repeats: int = 1,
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
) -> "Matrix":
    """Evaluate a recipe across corpora: train on each one, and on all the others, and test on each.

    A diagonal cell is cross-validated under `split`. Any other cell uses the classes that its training and test
    corpora have in common.

    Parameters
    ----------
    corpora : sequence of paths or DataFrames
        At least two corpora.
    out : path, optional
        A directory for the tables and the heat map.
    repeats : int
        The number of repetitions, with seeds that count up from `seed`.

    Returns
    -------
    Matrix
        The score of each pair of training and test corpora.
    """
    setup = ExperimentSetup(to_source_list(corpora), dict(locals()), repeats)
    from emovote.evaluation.cross_corpus.evaluator import evaluate_cross_corpus
    from emovote.report.analysis_writers import MATRIX_CONTENTS, write_matrix

    if len(setup.sources) < 2:
        raise EmovoteError("A matrix needs two corpora or more. 'emovote evaluate' cross-validates one.")
    with setup.create_directory_guard(out, MATRIX_CONTENTS) as guard, setup.open_resources() as resources:
        loaded_corpora = setup.read_corpora(resources, guard)
        (recipe,) = setup.load_recipes(loaded_corpora, resources)
        result = evaluate_cross_corpus(loaded_corpora, recipe, resources, setup.protocol, setup.base)
        if out:
            with guard.stage_directory(Path(out)) as staging:
                write_matrix(result, staging)
            result.path = Path(out)
    return result


def _validate_model_suffix(out: PathLike | None) -> None:
    if out and (format_name := _FOREIGN_FORMAT_BY_SUFFIX.get(Path(out).suffix.lower())):
        raise EmovoteError(
            f"{out}: train does not export {format_name}. A model is a .emovote file, "
            f"such as {Path(out).with_suffix('.emovote')}."
        )


def _has_default_split(corpora: Sequence[Corpus]) -> bool:
    """Return whether there are several groups or predefined partitions. Training itself needs neither."""
    groups = {utterance.group for corpus in corpora for utterance in corpus.utterances}
    return len(groups) > 1 or any(corpus.has_partitions for corpus in corpora)
