"""The protocols of extractors, transforms and classifiers, their traits, and the validation of their options.

Every component is a scikit-learn estimator: the constructor only stores its parameters, and learned state is in
attributes that end in `_` and hold JSON values or arrays. The experiment sets the parameters 'random_state' and
'device'.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from inspect import signature
from typing import Annotated, Any, Literal, Protocol, get_type_hints, runtime_checkable

import numpy as np
from annotated_types import Ge, Gt, Le, Lt

from emovote.core.errors import EmovoteError, format_value, make_unknown_name_error

Count = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0), Lt(float("inf"))]
NonNegative = Annotated[float, Ge(0), Lt(float("inf"))]
Fraction = Annotated[float, Gt(0), Le(1)]
Rate = Annotated[float, Ge(0), Lt(1)]

# "vectors" is one row per segment; "frames" is one array of shape (frame_count, feature_count) per segment.
FeatureLayout = Literal["vectors", "frames"]


@dataclass(frozen=True)
class Traits:
    """Optional class attributes that describe a component to the pipeline."""

    # Part of the cache key: increment it when the component's output changes.
    version: int = 1
    gives: FeatureLayout = "vectors"
    takes: FeatureLayout = "vectors"
    # The name of the optional dependency group that the component needs.
    requires: str | None = None
    # The component uses all cores or a GPU, so instances run sequentially.
    exclusive: bool = False
    # The fitted state of the transform is cached.
    costly: bool = False
    # The transform's `fit` takes `shifts`, the feature differences between clean and augmented training segments.
    takes_shifts: bool = False


def get_libraries(component: Any) -> tuple[str, ...]:
    """Return the distributions, other than NumPy and SciPy, whose versions enter a component's cache key.

    A component lists them in `libraries`, which may be a property if they depend on its parameters.
    """
    return tuple(getattr(component, "libraries", ()))


def get_traits(component: Any) -> Traits:
    return Traits(
        **{trait.name: getattr(component, trait.name) for trait in fields(Traits) if hasattr(component, trait.name)}
    )


@runtime_checkable
class Extractor(Protocol):
    """Computes the features of each segment. It is stateless, so its output is cached.

    Optional: `as_function()` returns the extraction of one segment as a plain function, which is cheaper to send to a
    worker; `pinned_options()` returns options that identify its dependencies, such as a checksum of weights.
    """

    def extract_batch(self, utterances: Sequence[np.ndarray]) -> list[np.ndarray]: ...


@runtime_checkable
class Transform(Protocol):
    """An unsupervised transformer, fitted to a training set."""

    def fit_transform(self, X: Any) -> Any: ...

    def transform(self, X: Any) -> Any: ...


@runtime_checkable
class Classifier(Protocol):
    """A supervised estimator. An internal validation split must keep the rows of each group together.

    Optional: `fit_held_out(X, y, folds)` fits and returns out-of-fold probabilities, where that is cheaper than
    refitting. `predict_segments(X)` returns one array of shape (window_count, class_count) per row, which the rule
    named by `voting` fuses.
    """

    def fit(self, X: Any, y: np.ndarray, groups: np.ndarray | None = None) -> Any: ...

    def predict_proba(self, X: Any) -> np.ndarray: ...


def get_role(component: type) -> str:
    roles: dict[str, type] = {"extractor": Extractor, "classifier": Classifier, "transform": Transform}
    for role, contract in roles.items():
        if issubclass(component, contract):
            return role
    return "unusable component"


def parse_component_options(component: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `options` against the constructor's annotations, and return them converted to the annotated types."""
    from pydantic import ValidationError

    parsed_options = {}
    for name, value in options.items():
        try:
            parsed_options[name] = _build_validator(component, name).validate_python(value)
        except ValidationError as error:
            raise EmovoteError(f"{name} = {format_value(value)} is refused: {error.errors()[0]['msg']}.") from None
    return parsed_options


def validate_estimator_options(estimator: Any) -> None:
    """Apply a recipe's validation to an estimator's parameters. Call it in `fit`."""
    parse_component_options(type(estimator), estimator.get_params(deep=False))


@cache
def _build_validator(component: Any, name: str) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    parameters = signature(component).parameters
    if name not in parameters:
        raise make_unknown_name_error("option", name, parameters)
    annotation = get_type_hints(component.__init__, include_extras=True).get(name, Any)
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
