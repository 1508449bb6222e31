"""The option groups that the API's functions and the commands share.

To add an option, add a field to its dataclass. The command line and the server then offer it. The API's signatures are
written out for type checkers and editors, and a test names each one that lacks the new parameter.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import cleandoc
from textwrap import fill, indent
from typing import TYPE_CHECKING, Any, TypeVar

from emovote.core.options import OptionSpec, declare_option, get_option_specs
from emovote.corpus.records import CorpusOptions, InputOptions
from emovote.inference.options import PredictionOptions

if TYPE_CHECKING:
    from emovote.inference.model import Model
    from emovote.recipes.loading import RecipeSource

PathLike = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])

_INDENT = " " * 4


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions:
    """How `evaluate`, `sweep`, `train` and `matrix` fit a recipe, and where they run."""

    config: "RecipeSource | None" = declare_option(
        "A recipe: classic (default), quick, modern, best, paper-ann, paper-dscnn, paper-vggish, dscnn, ann-cnn, "
        "or a file.",
        metavar="NAME|FILE",
    )
    base: "Model | PathLike | None" = declare_option(
        "Adapt this model file, or 'built-in'. Without `config`, that model's features are used.", metavar="MODEL"
    )
    overrides: Mapping[str, Any] | None = declare_option(
        "Override a key of the recipe.", metavar="KEY=VALUE", flag="--set", multiple=True
    )
    pause: float | None = declare_option(
        "A longer gap, in seconds, separates two speech segments; 0.4 in most recipes.",
        metavar="SECONDS",
        text_type=float,
    )
    split: str | None = declare_option(
        "The cross-validation scheme: speaker (whole speakers), loso (leave one speaker out), column (the table's "
        "folds), corpus (leave one corpus out), random or holdout. The last two test speakers who are in the training "
        "set. The default is the corpus's own train, dev and test partitions, or else speaker."
    )
    folds: int = declare_option(
        'The number of folds of `split="speaker"` and `split="random"`.', default=5, text_type=int
    )
    seed: int = declare_option("The seed of every random choice.", default=0, text_type=int)
    jobs: int | None = declare_option("The number of CPU cores to use; all by default.", text_type=int)
    device: str = declare_option("Where encoders and CNNs run: auto, cpu, cuda or mps.", default="auto")
    scheduler: str | None = declare_option("Run on the Dask cluster at this address.", metavar="ADDRESS")
    overwrite: bool = declare_option("Replace an earlier result.", default=False, text_type=bool)


INPUT_OPTIONS = get_option_specs(InputOptions)
CORPUS_OPTIONS = get_option_specs(CorpusOptions)
# `check`, `features` and `serve` read unlabelled audio too, and then `target` has no effect.
UNLABELLED_CORPUS_OPTIONS = {name: spec for name, spec in CORPUS_OPTIONS.items() if name != "target"}
EXPERIMENT_OPTIONS = get_option_specs(ExperimentOptions)
PREDICTION_OPTIONS = get_option_specs(PredictionOptions)
# The prediction options that `evaluate` takes with `model`. Its `classes` and `pause` are in the other groups.
SAVED_MODEL_OPTIONS = get_option_specs(PredictionOptions, "prior", "baseline")


def add_option_docs(specs: Mapping[str, OptionSpec]) -> Callable[[Function], Function]:
    """Append the options' help to a function's docstring, as its numpydoc section "Other Parameters"."""

    def extend_docstring(function: Function) -> Function:
        entries = [f"{name}\n{indent(fill(spec.help, 96), _INDENT)}" for name, spec in specs.items()]
        function.__doc__ = "\n".join([cleandoc(function.__doc__ or ""), "", "Other Parameters", "-" * 16, *entries])
        return function

    return extend_docstring
