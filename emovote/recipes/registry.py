"""The component registry. Recipes and saved files refer to code only by these names, never by import path."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from emovote import classifiers, features
from emovote.core.errors import EmovoteError, make_unknown_name_error

ENTRY_POINT_GROUP = "emovote.recognizers"

# Classes are looked up by attribute name, so that only those that a recipe uses are imported.
_BUILT_IN_COMPONENTS = {
    "contours": (features, "Contours"),
    "encoder": (features, "Encoder"),
    "mfcc": (features, "MFCC"),
    "prosody": (features, "Prosody"),
    "part": (features, "Part"),
    "pca": (features, "EnergyPCA"),
    "robust": (features, "Robust"),
    "supervector": (features, "Supervector"),
    "zscore": (features, "ZScore"),
    "bp": (classifiers, "BPClassifier"),
    "discriminant": (classifiers, "DiscriminantClassifier"),
    "elman": (classifiers, "ElmanClassifier"),
    "pnn": (classifiers, "PNNClassifier"),
    "rbf": (classifiers, "RBFClassifier"),
    "ridge": (classifiers, "RidgeClassifier"),
    "svm": (classifiers, "SVMClassifier"),
}


@cache
def _find_plugins() -> dict[str, EntryPoint]:
    return {entry_point.name.lower(): entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}


def list_component_names() -> list[str]:
    return sorted({*_BUILT_IN_COMPONENTS, *_find_plugins()})


def find_component(name: str) -> Any:
    """Return the extractor, transform or classifier class registered as `name`. Built-in names take precedence."""
    if name in _BUILT_IN_COMPONENTS:
        return getattr(*_BUILT_IN_COMPONENTS[name])
    if name not in _find_plugins():
        raise make_unknown_name_error("component", name, list_component_names())
    try:
        return _find_plugins()[name].load()
    except (ImportError, AttributeError) as error:
        raise EmovoteError(f"Cannot load the plugin '{name}' ({_find_plugins()[name].value}): {error}.") from None
