"""The classes that a model may predict, and their prior probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.text import format_list, normalize_name
from emovote.corpus.labels import match_class
from emovote.inference.options import PriorSource

EQUAL = "equal"

_MIN_REMAINDER = 1e-6
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Prior:
    """The prior `probabilities` of the selected `classes`, which have `class_indices` among the model's classes."""

    classes: list[str]
    class_indices: np.ndarray
    probabilities: np.ndarray

    def apply(self, scores: np.ndarray) -> np.ndarray:
        """Apply Bayes' rule along the last axis of `scores`, which are probabilities under a uniform prior."""
        if self.is_uniform and len(self.class_indices) == scores.shape[-1]:
            return scores
        weighted = np.maximum(scores[..., self.class_indices], _MIN_PROBABILITY) * self.probabilities
        return weighted / weighted.sum(-1, keepdims=True)

    def expand(self, class_count: int) -> np.ndarray:
        """Return the probabilities of all `class_count` classes of the model, with 0 for the unselected ones."""
        return np.bincount(self.class_indices, self.probabilities, class_count)

    @property
    def is_uniform(self) -> bool:
        return bool(np.ptp(self.probabilities) == 0)

    def __str__(self) -> str:
        pairs = zip(self.classes, self.probabilities, strict=True)
        return EQUAL if self.is_uniform else ", ".join(f"{label} {probability:.0%}" for label, probability in pairs)


def make_prior(
    model_classes: Sequence[str],
    default: Mapping[str, float] | None,
    prior: PriorSource | None,
    classes: Sequence[str] | None,
) -> Prior:
    """Resolve the options `prior` and `classes` against the model's classes and its `default` prior."""
    if isinstance(classes, str):
        classes = [name for name in classes.split(",") if name.strip()]
    requested = {_resolve_class(name, model_classes) for name in classes or model_classes}
    selected = [label for label in model_classes if label in requested]
    if len(selected) < 2:
        raise EmovoteError(f"`classes` must name two classes or more; got only '{selected[0]}'.")
    if prior is None and default:
        weights = np.array([default[label] for label in selected])
    else:
        weights = _complete_weights(_parse_prior(prior or EQUAL), selected)
    return Prior(selected, np.array([list(model_classes).index(label) for label in selected]), weights / weights.sum())


def _resolve_class(name: str, classes: Sequence[str]) -> str:
    label = match_class(name.strip(), classes)
    if label is None:
        raise make_unknown_name_error("class", name.strip(), classes)
    return label


def _parse_prior(prior: PriorSource) -> Mapping[str, float]:
    if not isinstance(prior, str):
        return prior
    if normalize_name(prior) == EQUAL:
        return {}
    weights = {}
    for pair in prior.split(","):
        name, _, text = pair.strip().rpartition("=")
        try:
            weight = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            name = ""
        if not name or name in weights:
            raise EmovoteError(
                f"`prior` takes 'equal' or one probability per class, as in neutral=0.7,anger=0.2; got '{prior}'."
            )
        weights[name] = weight
    return weights


def _complete_weights(requested: Mapping[str, float], classes: Sequence[str]) -> np.ndarray:
    """Divide the remaining probability among the omitted classes. If none is omitted, the weights may be counts."""
    weights = {_resolve_class(name, classes): weight for name, weight in requested.items()}
    if len(weights) < len(requested):
        raise EmovoteError(f"`prior` names one class twice, in different spellings: {format_list(requested)}.")
    if not all(0 < weight < np.inf for weight in weights.values()):
        raise EmovoteError("`prior` takes probabilities above 0. To exclude a class, omit it from `classes`.")
    remainder, omitted = 1 - sum(weights.values()), [label for label in classes if label not in weights]
    if omitted and remainder < _MIN_REMAINDER:
        raise EmovoteError(
            f"`prior` leaves no probability for {', '.join(omitted)}. Pass probabilities that sum to less than 1, "
            "or restrict `classes`."
        )
    return np.array([weights[label] if label in weights else remainder / len(omitted) for label in classes])
