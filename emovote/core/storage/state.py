"""Serialization of learned state as JSON and arrays in one safetensors file. Loading never executes code.

As in scikit-learn, a component's learned state is its public attributes that end in `_`. Nothing else is stored.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from emovote.core.errors import EmovoteError
from emovote.core.storage.files import write_atomically

State = dict[str, Any]
MAX_FILE_BYTES = 16 * 2**30
# The tensor that holds the JSON as bytes, since the header is limited to 100 MB. Earlier formats used the header.
_CONTENT = "content"
_PLAIN_TYPES = frozenset([type(None), bool, int, float, str])
_STORABLE_DTYPES = frozenset("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split())


def get_state(component: Any, unfitted: Any = None) -> State:
    """Return a component's learned state, and raise if that state would not restore the component.

    With `unfitted`, the same component before `fit`, a parameter that `fit` changed is detected too.
    """
    component_name = type(component).__name__
    unsaved = find_unsaved_attributes(component, unfitted)
    if unsaved:
        raise EmovoteError(
            f"{component_name} cannot be saved: it keeps state in {', '.join(map(repr, unsaved))}. "
            "Only public attributes that end in '_' are stored, so its fit must use names such as "
            f"'{unsaved[0].strip('_')}_'."
        )
    state = get_learned_attributes(component)
    validate_stored_attributes(component)
    for name, value in state.items():
        try:
            _pack_value(value, {})
        except EmovoteError as error:
            raise EmovoteError(f"{component_name} cannot be saved because of its attribute '{name}'. {error}") from None
    return state


def set_state(component: Any, state: State) -> Any:
    """Load `state` into an unfitted component, and return the component."""
    if not all(map(is_learned, state)):
        raise EmovoteError(f"The stored state of {type(component).__name__} has names that are not learned attributes.")
    vars(component).update(state)
    return component


def write_state(path: Path, state: State, *, kind: str, version: int) -> None:
    """Atomically write nested dicts, lists, numbers, strings and arrays."""
    arrays: dict[str, np.ndarray] = {}
    content = json.dumps(_pack_value(state, arrays))
    header = {"format": kind, "version": str(version), "sha256": _compute_checksum(content, arrays)}
    arrays[_CONTENT] = np.frombuffer(content.encode(), np.uint8)
    with write_atomically(path) as temporary:
        temporary.write_bytes(save(arrays, header))


def read_state(path: Path, *, kind: str, version: int) -> State:
    """Read a file from `write_state`. Raise if it is corrupt, edited, of another `kind` or newer than `version`."""
    return read_versioned_state(path, kind=kind, max_version=version)[0]


def read_versioned_state(path: Path, *, kind: str, max_version: int) -> tuple[State, int]:
    """As `read_state`, and also return the format version that the file was written in."""
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise EmovoteError(f"{path}: {size:,} bytes is over the limit of {MAX_FILE_BYTES:,} bytes.")
    try:
        with safe_open(path, "np") as file:
            header = file.metadata() or {}
            if header.get("format") != kind:
                raise EmovoteError(f"{path}: this is not an {kind}.")
            if int(header["version"]) > max_version:
                raise EmovoteError(
                    f"{path}: its format {header['version']} is newer than this release's {max_version}. "
                    "Upgrade emovote."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        content = arrays.pop(_CONTENT).tobytes().decode() if _CONTENT in arrays else header[_CONTENT]
        if int(header["version"]) < 1 or header["sha256"] != _compute_checksum(content, arrays):
            raise EmovoteError(f"{path}: its checksum does not match, so it was damaged or edited after saving.")
        return _unpack_value(json.loads(content), arrays), int(header["version"])
    except EmovoteError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise EmovoteError(f"{path}: this is not an {kind}, or it is cut short or damaged ({error}).") from None


def _compute_checksum(content: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(content.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _pack_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Convert `value` to JSON values, and move its arrays into `arrays`."""
    if isinstance(value, np.ndarray):
        return _pack_array(value, arrays)
    if isinstance(value, dict):
        return {_pack_key(key): _pack_value(item, arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return value if _is_plain(value) else [_pack_value(item, arrays) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise _build_storage_error(f"A {type(value).__name__}")


def _is_plain(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether all items are scalars. This fast path serves a run's columns, which have millions of items."""
    return _PLAIN_TYPES.issuperset(map(type, items))


def _pack_array(array: np.ndarray, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if array.dtype.kind == "U":
        return {"$text": array.tolist()}
    if array.dtype.kind == "O" and all(item is None or isinstance(item, str | int | float) for item in array.flat):
        return {"$text": array.tolist()}
    if array.dtype.name not in _STORABLE_DTYPES:
        raise _build_storage_error(f"An array of type {array.dtype.name}")
    name = str(len(arrays))
    arrays[name] = np.asarray(array, order="C")
    return {"$array": name}


def _pack_key(key: Any) -> str:
    if not isinstance(key, str):
        raise _build_storage_error(f"A dict with the key {key!r}, which is not text,")
    # Escape a leading "$", so that a user's key, such as a label, is not read as "$array" or "$text".
    return f"${key}" if key.startswith("$") else key


def _build_storage_error(description: str) -> EmovoteError:
    return EmovoteError(
        f"{description} cannot be stored: learned state must be JSON values and arrays of numbers or text."
    )


def _unpack_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return value if _is_plain(value) else [_unpack_value(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return arrays[value["$array"]]
    if "$text" in value:
        return np.array(value["$text"])
    return {key.removeprefix("$"): _unpack_value(item, arrays) for key, item in value.items()}


# Set by scikit-learn's `validate_data`.
_SKLEARN_INPUT_ATTRIBUTES = ("n_features_in_", "feature_names_in_")
# Private attributes that scikit-learn classes set in `fit` and never read in `transform` or `predict_proba`.
_KMEANS_FIT_ATTRIBUTES = "_algorithm _n_init _n_threads _tol"
_SKLEARN_FIT_ATTRIBUTES = {
    "BaseEstimator": "_metadata_request _n_features_out _sklearn_output_config",
    "FastICA": "_unmixing",
    "KMeans": _KMEANS_FIT_ATTRIBUTES,
    "LinearDiscriminantAnalysis": "_max_components",
    "MiniBatchKMeans": f"{_KMEANS_FIT_ATTRIBUTES} _batch_size _counts _ewa_inertia _ewa_inertia_min _init_size "
    "_n_since_last_reassign _no_improvement",
    "MLPClassifier": "_best_coefs _best_intercepts _label_binarizer _no_improvement_count _optimizer _random_state",
    "NMF": "_beta_loss _n_components",
    "PCA": "_fit_svd_solver",
    "RBFSampler": "_gamma",
}


def is_learned(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def get_learned_attributes(component: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(component).items() if is_learned(name)}


def validate_stored_attributes(component: Any) -> None:
    """Raise `TypeError` if a component has a learned attribute that its own class's `stored_attributes` does not list.

    The names of learned attributes are keys of the model format, so every built-in class declares them. The declaration
    is not inherited: a plugin's subclass may add attributes without one.
    """
    declared = vars(type(component)).get("stored_attributes")
    if declared is None:
        return
    undeclared = get_learned_attributes(component).keys() - {*declared, *_SKLEARN_INPUT_ATTRIBUTES}
    if undeclared:
        raise TypeError(
            f"{type(component).__name__}.stored_attributes does not list {sorted(undeclared)}. "
            "Learned attributes are keys of the model format: adding or renaming one needs a migration."
        )


def find_unsaved_attributes(component: Any, unfitted: Any = None) -> list[str]:
    """List the attributes that `fit` created or changed and that serialization would lose.

    `unfitted` is the same component as the recipe builds it. Without it, a changed parameter is not detected.
    """
    before = vars(_rebuild_unfitted(component) if unfitted is None else unfitted)
    transient_names = _list_transient_attributes(type(component))
    return [
        name
        for name, value in vars(component).items()
        if not (is_learned(name) or name in transient_names or (name in before and _is_unchanged(before[name], value)))
    ]


def _rebuild_unfitted(component: Any) -> Any:
    options = {
        name: getattr(component, name) for name in signature(type(component)).parameters if hasattr(component, name)
    }
    return type(component)(**options)


def _list_transient_attributes(component_class: type) -> set[str]:
    names: set[str] = set()
    for base in component_class.__mro__:
        names.update(name for name, member in vars(base).items() if isinstance(member, cached_property))
        if base.__module__.startswith("sklearn."):
            names.update(_SKLEARN_FIT_ATTRIBUTES.get(base.__name__, "").split())
    return names


def _is_unchanged(before: Any, after: Any) -> bool:
    """Compare by value. Objects without comparable content, such as locks, are equal if their types are."""
    if before is after:
        return True
    if type(before) is not type(after):
        return False
    if isinstance(before, Mapping):
        return before.keys() == after.keys() and all(_is_unchanged(before[key], after[key]) for key in before)
    if isinstance(before, list | tuple):
        return len(before) == len(after) and all(map(_is_unchanged, before, after))
    if isinstance(before, np.ndarray | np.generic | float):
        return np.array_equal(before, after, equal_nan=np.asarray(before).dtype.kind == "f")
    if isinstance(before, str | bytes | int | set | frozenset):
        return before == after
    return _is_unchanged(getattr(before, "__dict__", None), getattr(after, "__dict__", None))
