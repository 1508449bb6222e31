"""The immutable, validated form of a recipe."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import signature
from typing import Any, Literal, Self

from emovote.audio.segmentation.segmenter import Segmentation
from emovote.core.contracts import Traits, get_libraries, get_traits
from emovote.core.errors import require_extra
from emovote.core.runtime.versions import get_library_versions
from emovote.fusion.anchored import AnchoredFusion
from emovote.fusion.engine import Fusion, RankBy
from emovote.recipes.registry import find_component

# In adaptation: the names of the base model's two voters, and of the fusion that gives the prediction.
BASE = "base"
BASE_RELABELLED = "base-relabelled"
BASE_VOTERS = (BASE, BASE_RELABELLED)
ADAPTED = "adapted"

_CLASSIFICATION_RULES = {"mean": "sum", "stacking": "logistic"}


def to_classification_rule(rule: str) -> str:
    """Return the classification rule for `rule`. A recipe serves both tasks, so it can name a regression rule."""
    return _CLASSIFICATION_RULES.get(rule, rule)


def resolve_weights(
    rule: str, weights: str | Sequence[float], expected: Mapping[str, float], voters: Sequence[str]
) -> str | tuple[float, ...]:
    """Return a fusion's weights. `expected` applies to a logistic or stacking rule whose `weights` are "equal"."""
    if expected and weights == "equal" and to_classification_rule(rule) == "logistic":
        return tuple(expected.get(voter, 1.0) for voter in voters)
    return weights if isinstance(weights, str) else tuple(weights)


@dataclass(frozen=True)
class Step:
    """A registered component `name` with all its `options`. `key` is unique within the recipe."""

    key: str
    name: str
    options: Mapping[str, Any]

    @property
    def component_class(self) -> Any:
        return find_component(self.name)

    def build_component(self, *, seed: int = 0, device: str = "auto") -> Any:
        """Instantiate the component, passing `seed` and `device` if its constructor takes them."""
        parameters = signature(self.component_class).parameters
        run_options = {
            name: value for name, value in (("random_state", seed), ("device", device)) if name in parameters
        }
        return self.component_class(**deepcopy(dict(self.options)), **run_options)

    @cached_property
    def traits(self) -> Traits:
        return get_traits(self.component_class)

    def require_extra(self, purpose: str) -> None:
        if self.traits.requires:
            require_extra(self.traits.requires, purpose)

    def get_cache_identity(self, device: str) -> list[Any]:
        """Return the values that determine the component's output, for cache keys."""
        libraries = get_library_versions("numpy", "scipy", *get_libraries(self.build_component(device=device)))
        return [self.name, self.traits.version, dict(self.options), libraries]


@dataclass(frozen=True)
class Recognizer:
    """A feature chain followed by a classifier.

    Attributes
    ----------
    features : str
        The name of the feature set.
    chain : tuple of Step
        The extractor and the transforms of that feature set, including those of its base feature sets.
    classifier : Step
    inner : {"folds", "holdout", "none"}
        Whether out-of-fold votes are computed for all inner folds, for one, or for none.
    keep_features : int or None
        The number of features to select in each fit. None uses all.
    """

    features: str
    chain: tuple[Step, ...]
    classifier: Step
    inner: Literal["folds", "holdout", "none"]
    keep_features: int | None

    @property
    def is_robust(self) -> bool:
        return any(step.traits.takes_shifts for step in self.chain)


@dataclass(frozen=True)
class FusionConfig:
    """The settings of one fusion, with its voter patterns and weights resolved."""

    rule: str
    voters: tuple[str, ...]
    weights: str | tuple[float, ...]
    ties: Literal["best", "listed"]
    rank_by: RankBy
    best_per_features: int | None

    def build_fusion(self) -> Fusion:
        return Fusion(to_classification_rule(self.rule), weights=self.weights, ties=self.ties, rank_by=self.rank_by)

    def select_voters(self, voters: Collection[str]) -> Self:
        """Return a copy restricted to `voters`, preserving their order and weights."""
        indices = [index for index, voter in enumerate(self.voters) if voter in voters]
        weights = self.weights if isinstance(self.weights, str) else tuple(self.weights[index] for index in indices)
        return replace(self, voters=tuple(self.voters[index] for index in indices), weights=weights)


@dataclass(frozen=True)
class AdaptedFusionConfig(FusionConfig):
    """The fusion of an adapted model: the base model's voters, followed by those of the recipe's first fusion."""

    @classmethod
    def from_fusion(cls, fusion: FusionConfig) -> Self:
        return cls("logistic", (*BASE_VOTERS, *fusion.voters), "equal", "best", "uar", None)

    def build_fusion(self) -> Fusion:
        return AnchoredFusion()


@dataclass(frozen=True)
class Recipe:
    """The features, recognizers and fusions of an experiment or a model.

    Attributes
    ----------
    name : str
    inner_folds : int
        The number of inner folds for out-of-fold votes.
    augment : tuple of str
        The augmentations applied to the training set.
    speaker_normalization : bool
        Whether each speaker's mean feature vector is subtracted.
    segmentation : Segmentation
    recognizers : mapping of str to Recognizer
    fusions : mapping of str to FusionConfig
        The first one gives the prediction.
    base_inputs : mapping of str to Step
        In adaptation, this recipe's step for each extractor key of the base model. Otherwise empty.
    """

    name: str
    inner_folds: int
    augment: tuple[str, ...]
    speaker_normalization: bool
    segmentation: Segmentation
    recognizers: Mapping[str, Recognizer]
    fusions: Mapping[str, FusionConfig]
    base_inputs: Mapping[str, Step]
    _table: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe's TOML structure, with all defaults filled in."""
        return deepcopy(self._table)

    @property
    def extractors(self) -> list[Step]:
        first_steps = [recognizer.chain[0] for recognizer in self.recognizers.values()]
        return list({step.key: step for step in (*first_steps, *self.base_inputs.values())}.values())

    @property
    def has_exclusive_classifier(self) -> bool:
        """Whether a classifier uses all cores or a GPU, so that fits must run sequentially."""
        return any(recognizer.classifier.traits.exclusive for recognizer in self.recognizers.values())

    @property
    def has_robust_recognizer(self) -> bool:
        return any(recognizer.is_robust for recognizer in self.recognizers.values())

    @property
    def has_telephone_augmentation(self) -> bool:
        """Whether every recognizer is trained with telephone-band augmentation."""
        return "telephone" in self.augment or all(recognizer.is_robust for recognizer in self.recognizers.values())

    def get_recognizer_signature(self, name: str) -> list[Any]:
        """Return the settings that determine the votes of recognizer `name`, for a fixed split and seed."""
        recognizer = self.recognizers[name]
        steps = [(step.name, step.options) for step in (*recognizer.chain, recognizer.classifier)]
        common_settings = [self.inner_folds, self.augment, self.speaker_normalization, self.segmentation]
        return [steps, recognizer.inner, recognizer.keep_features, *common_settings]

    def require_extras(self) -> None:
        for recognizer in self.recognizers.values():
            for step in (*recognizer.chain, recognizer.classifier):
                step.require_extra(f"The recipe '{self.name}', for its component '{step.name}',")
