"""The steps that `evaluate`, `sweep`, `train` and `matrix` share: from their arguments to recipes and corpora."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from emovote.api.arguments import iter_corpus_files, read_corpora
from emovote.api.options import ExperimentOptions, PathLike
from emovote.api.prediction import resolve_model
from emovote.core.errors import EmovoteError
from emovote.core.options import create_options, select_options
from emovote.core.storage.output_guard import OutputGuard
from emovote.corpus.records import Corpus, CorpusOptions, CorpusSource
from emovote.evaluation.experiment import PretrainedModel
from emovote.evaluation.splits import SplitOptions
from emovote.inference.model import Model
from emovote.pipeline.extraction import start_extraction_workers
from emovote.pipeline.feature_store import count_uncached_recordings
from emovote.pipeline.resources import Resources, open_resources
from emovote.recipes.loading import DEFAULT_RECIPE, RecipeSource, find_recipe_path, load_recipe
from emovote.recipes.recipe import Recipe
from emovote.training.adaptation import build_adaptation_recipe


class ExperimentSetup:
    """One call's corpus `sources`, and the experiment and corpus options among its `arguments`."""

    def __init__(self, sources: Sequence[CorpusSource], arguments: Mapping[str, Any], repeats: int = 1) -> None:
        self.sources = sources
        self.options = create_options(ExperimentOptions, arguments)
        self.corpus_options = select_options(CorpusOptions, arguments)
        self.protocol = SplitOptions(self.options.split, self.options.folds, self.options.seed, repeats)

    @property
    def pause_override(self) -> dict[str, float]:
        return {} if self.options.pause is None else {"segmenter.pause": self.options.pause}

    @property
    def base(self) -> PretrainedModel | None:
        return PretrainedModel(self._base_model.name, self._base_model.stored) if self._base_model else None

    def load_recipes(
        self, corpora: Sequence[Corpus], resources: Resources, variants: Sequence[Mapping[str, Any]] = ({},)
    ) -> list[Recipe]:
        """Load the recipe once per mapping of extra overrides in `variants`.

        Validating a recipe imports scikit-learn, which takes a second. The extraction workers start meanwhile.
        """
        overrides = {**(self.options.overrides or {}), **self.pause_override}
        utterance_count = sum(len(corpus.utterances) for corpus in corpora)
        with start_extraction_workers(resources, count_uncached_recordings(resources, utterance_count)):
            return [load_recipe(self._recipe_source, {**overrides, **variant}) for variant in variants]

    def open_resources(self) -> AbstractContextManager[Resources]:
        return open_resources(self.options.jobs, self.options.device, self.options.scheduler)

    def create_file_guard(self, path: PathLike | None) -> OutputGuard:
        return OutputGuard(files=[path], inputs=self._iter_inputs(), overwrite=self.options.overwrite)

    def create_directory_guard(self, path: PathLike | None, names: Sequence[str]) -> OutputGuard:
        return OutputGuard(
            directories=[path], names=names, inputs=self._iter_inputs(), overwrite=self.options.overwrite
        )

    def read_corpora(self, resources: Resources, guard: OutputGuard) -> list[Corpus]:
        """Load `sources`, and validate that no output replaces one of their files."""
        if not self.sources:
            raise EmovoteError("Name at least one corpus.")
        corpora = read_corpora(self.sources, self.corpus_options, resources.cache.download_directory)
        guard.validate_paths(self._iter_inputs(corpora))
        return corpora

    @cached_property
    def _recipe_source(self) -> RecipeSource:
        if self.options.config is not None:
            return self.options.config
        return build_adaptation_recipe(self._base_model.fitted.recipe) if self._base_model else DEFAULT_RECIPE

    @cached_property
    def _base_model(self) -> Model | None:
        options = self.options
        return None if options.base is None else resolve_model(options.base, options.jobs, options.device)

    def _iter_inputs(self, corpora: Sequence[Corpus] = ()) -> Iterator[object]:
        yield find_recipe_path(self._recipe_source)
        if self._base_model:
            yield self._base_model.path
        yield from self.sources
        yield from iter_corpus_files(corpora)
