"""A fitted recipe, which maps the features of speech segments to each recognizer's votes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from emovote.core.probability import softmax
from emovote.corpus.labels import match_class
from emovote.fusion.rules import to_log_probabilities
from emovote.fusion.window_voting import fuse_windows
from emovote.pipeline.variants import PredictionVariants
from emovote.recipes.recipe import BASE, BASE_RELABELLED, BASE_VOTERS, Recipe, Step
from emovote.tasks import Task
from emovote.tasks.voter import Voter
from emovote.training.chain import iter_classifier_inputs, subtract_speaker_means
from emovote.training.ensemble import Ensemble, Votes

# A linear map from the base model's logits to the corpus's classes. It finds the classes whose names differ.
_RELABELLING_STEP = Step(BASE_RELABELLED, "ridge", {"kernel": "linear", "alpha": 1.0})


@dataclass
class RecognizerOutputs:
    """The outputs of a recipe's recognizers for a batch of segments.

    Attributes
    ----------
    votes : dict of str to ndarray of shape (n_segments, n_outputs)
        Class probabilities or target values, by recognizer name.
    window_votes : dict of str to list of ndarray of shape (n_windows, n_outputs)
        For each CNN recognizer, the votes on the windows of each segment.
    elapsed_seconds : dict of str to float
        The wall-clock time of each transform and classifier, by step key.
    """

    votes: dict[str, np.ndarray] = field(default_factory=dict)
    window_votes: dict[str, list[np.ndarray]] = field(default_factory=dict)
    elapsed_seconds: dict[str, float] = field(default_factory=dict)

    def copy_recognizer(self, name: str, other: "RecognizerOutputs") -> None:
        """Copy the outputs of recognizer `name`, and all timings, from `other`."""
        self.votes[name] = other.votes[name]
        self.elapsed_seconds |= other.elapsed_seconds
        if name in other.window_votes:
            self.window_votes[name] = other.window_votes[name]

    @contextmanager
    def measure_time(self, key: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.elapsed_seconds[key] = time.perf_counter() - start_time


@dataclass(frozen=True)
class FittedRecipe:
    """A recipe with its learned state.

    Attributes
    ----------
    recipe : Recipe
    task : Task
    narrowband_fraction : float
        The fraction of the training utterances that are narrowband (telephone) audio.
    transforms : mapping of str to transform
        The fitted transforms, by step key.
    voters : mapping of str to Voter
        The fitted voters by name. Those of the base model come first.
    ensembles : mapping of str to Ensemble
        The fitted fusions by name. The first one gives the model's prediction.
    base : FittedRecipe or None
        The saved model that this one adapts.
    """

    recipe: Recipe
    task: Task
    narrowband_fraction: float
    transforms: Mapping[str, Any]
    voters: Mapping[str, Voter]
    ensembles: Mapping[str, Ensemble]
    base: "FittedRecipe | None" = None

    @property
    def classes(self) -> list[str]:
        return self.task.names

    @property
    def primary_ensemble(self) -> Ensemble:
        return next(iter(self.ensembles.values()))

    @property
    def interval_half_widths(self) -> np.ndarray | None:
        """For regression, each target's prediction interval half-width. NaN with too few out-of-fold errors."""
        return self.primary_ensemble.interval_half_widths

    @property
    def kept_features(self) -> dict[str, list[str]]:
        """For each recognizer with `keep_features`, the names of its features in the order of selection."""
        columns = {
            name: voter.selected_columns for name, voter in self.voters.items() if voter.selected_columns is not None
        }
        return {name: self._get_feature_names(name, indices) for name, indices in columns.items()}

    @property
    def normalizes_speakers(self) -> bool:
        return self.recipe.speaker_normalization or (self.base is not None and self.base.normalizes_speakers)

    @cached_property
    def variant_selector(self) -> PredictionVariants:
        """The bandwidths that the model accepts. Telephone augmentation counts only if the base model had it too."""
        is_augmented = self.recipe.has_telephone_augmentation and (
            self.base is None or self.base.variant_selector.has_telephone_augmentation
        )
        return PredictionVariants(self.narrowband_fraction, is_augmented)

    def run_recognizers(
        self, features: Mapping[str, Any], speakers: np.ndarray, utterance_indices: np.ndarray
    ) -> RecognizerOutputs:
        """Run the transforms and the voters on a batch of segments.

        Parameters
        ----------
        features : mapping of str to array-like of length n_segments
            Each extractor's output, by step key.
        speakers, utterance_indices : ndarray of shape (n_segments,)
            The speaker and the utterance of each segment. Only speaker normalization uses them.

        Returns
        -------
        RecognizerOutputs
        """
        outputs = RecognizerOutputs()

        def apply_step(chain: Sequence[Step], X: Any) -> Any:
            key = chain[-1].key
            if key in features:
                return features[key]
            with outputs.measure_time(key):
                return self.transforms[key].transform(X)

        if self.base and BASE in self.voters:
            with outputs.measure_time(BASE):
                logits = self.base.compute_base_logits(self.recipe, features, speakers, utterance_indices)
                for name in BASE_VOTERS:
                    self._run_voter(name, logits, outputs)
        for name, X in iter_classifier_inputs(self.recipe, self.voters, apply_step):
            if self.recipe.speaker_normalization:
                X = subtract_speaker_means(X, speakers, np.zeros(len(speakers), bool), utterance_indices)
            with outputs.measure_time(name):
                self._run_voter(name, X, outputs)
        return outputs

    def create_empty_outputs(self) -> RecognizerOutputs:
        """Return the recognizers' outputs for zero segments."""
        votes = dict.fromkeys(self.voters, np.empty((0, len(self.task.names))))
        return RecognizerOutputs(votes, {name: [] for name, voter in self.voters.items() if voter.has_window_votes})

    def fuse_votes(self, votes: Votes) -> np.ndarray:
        """Return the first ensemble's predictions, of shape (n_segments, n_outputs)."""
        return self.primary_ensemble.fuse(votes)

    def compute_base_logits(
        self, recipe: Recipe, features: Mapping[str, Any], speakers: np.ndarray, utterance_indices: np.ndarray
    ) -> np.ndarray:
        """Return this model's centered log-probabilities, from the `features` of the `recipe` that adapts it."""
        inputs = {key: features[step.key] for key, step in recipe.base_inputs.items()}
        log_probabilities = to_log_probabilities(
            self.fuse_votes(self.run_recognizers(inputs, speakers, utterance_indices).votes)
        )
        return log_probabilities - log_probabilities.mean(1, keepdims=True)

    def with_inverse_temperature(self, inverse_temperature: float) -> "FittedRecipe":
        name = next(iter(self.ensembles))
        return replace(
            self,
            ensembles={**self.ensembles, name: replace(self.primary_ensemble, inverse_temperature=inverse_temperature)},
        )

    def _run_voter(self, name: str, X: Any, outputs: RecognizerOutputs) -> None:
        voter = self.voters[name]
        if voter.has_window_votes:
            outputs.window_votes[name] = voter.predict_windows(X)
            outputs.votes[name] = fuse_windows(outputs.window_votes[name], voter.estimator.voting)
        else:
            outputs.votes[name] = voter.predict(X)

    def _get_feature_names(self, name: str, columns: np.ndarray) -> list[str]:
        """Return the extractor's names for `columns` if the transforms preserve columns, else indexed names."""
        from sklearn.base import OneToOneFeatureMixin

        extractor, *transforms = self.recipe.recognizers[name].chain
        mixing_steps = [step for step in transforms if not issubclass(step.component_class, OneToOneFeatureMixin)]
        if not mixing_steps and hasattr(extractor.component_class, "get_feature_names_out"):
            return extractor.build_component().get_feature_names_out()[columns].tolist()
        return [f"{(mixing_steps or [extractor])[-1].name}_{column}" for column in columns]


@dataclass(frozen=True)
class _ClassNameMapper:
    """Map the base model's logits to the corpus's classes by name. A class that the base lacks has logit 0."""

    classes: Sequence[str]
    base_classes: Sequence[str]

    def predict_proba(self, base_logits: np.ndarray) -> np.ndarray:
        logits = np.zeros((len(base_logits), len(self.classes)))
        for column, label in enumerate(self.classes):
            base_label = match_class(label, self.base_classes)
            if base_label is not None:
                logits[:, column] = base_logits[:, self.base_classes.index(base_label)]
        return softmax(logits)


def build_unfitted_voter(
    recipe: Recipe, task: Task, base: FittedRecipe | None, name: str, build_component: Callable[[Step], Any]
) -> Voter:
    """Build the voter `name`: a recognizer of `recipe`, or one of the two voters that take the logits of `base`."""
    if base and name in BASE_VOTERS:
        return task.build_voter(
            _ClassNameMapper(task.names, base.task.names) if name == BASE else _RELABELLING_STEP.build_component()
        )
    recognizer = recipe.recognizers[name]
    return task.build_voter(build_component(recognizer.classifier), recognizer.keep_features)
