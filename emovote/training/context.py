"""The inputs that all fits of one experiment share."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from emovote.pipeline.dataset import Dataset
from emovote.pipeline.resources import Resources
from emovote.recipes.recipe import BASE, BASE_VOTERS, Recipe, Step
from emovote.tasks import Task
from emovote.tasks.voter import Voter
from emovote.training.fitted import FittedRecipe, build_unfitted_voter


@dataclass(frozen=True)
class TrainingContext:
    """A recipe with the data, task and seed to fit it with. `base` is the saved model to adapt, if any."""

    recipe: Recipe
    dataset: Dataset
    task: Task
    seed: int
    base: FittedRecipe | None = None

    @property
    def resources(self) -> Resources:
        return self.dataset.extraction.resources

    @cached_property
    def y_true(self) -> np.ndarray:
        """The class index or the ratings of each utterance."""
        return self.task.encode_targets(self.dataset.utterances)

    @property
    def voter_names(self) -> list[str]:
        return [*(BASE_VOTERS if self.base else ()), *self.recipe.recognizers]

    def select_voter_features(self, names: Collection[str]) -> "TrainingContext":
        """Return a copy whose dataset has only the features that the voters in `names` use."""
        extractors = [recognizer.chain[0] for name, recognizer in self.recipe.recognizers.items() if name in names]
        if BASE in names:
            extractors += self.recipe.base_inputs.values()
        return replace(self, dataset=self.dataset.with_features({step.key for step in extractors}))

    def build_component(self, step: Step) -> Any:
        return step.build_component(seed=self.seed, device=self.resources.device)

    def build_voter(self, name: str) -> Voter:
        return build_unfitted_voter(self.recipe, self.task, self.base, name, self.build_component)
