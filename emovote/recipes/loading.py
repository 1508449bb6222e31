"""Load recipes from TOML by name or path, apply overrides, and derive modified recipes."""

import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from emovote.core.errors import EmovoteError, format_value, make_unknown_name_error
from emovote.core.text import format_list, read_text, truncate_text
from emovote.recipes.recipe import Recipe, Step
from emovote.recipes.schema import (
    FusionTable,
    RecipeTable,
    list_feature_set_lineage,
    parse_recipe,
    prefix_errors,
    validate_new_recognizer,
)

DEFAULT_RECIPE = "classic"
_MAX_RECIPE_BYTES = 2**20
# An override cannot create an intermediate table in these, since an unknown name there is a misspelling.
_CLOSED_TABLES = [(), ("features",), ("recognizers",), ("fusions",)]

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe


def list_built_in_recipes() -> dict[str, Path]:
    directory = Path(str(files("emovote.configs")))
    return {file.stem: file for file in sorted(directory.glob("*.toml"))}


def load_recipe(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load and validate a recipe.

    Parameters
    ----------
    source : str, path, mapping or Recipe
        The name of a built-in recipe, the path of a TOML file, the content of such a file, or a loaded recipe.
    overrides : mapping, optional
        Values by dotted key, such as `{"features.reduced.pca.threshold": 0.8}`.

    Returns
    -------
    Recipe

    Raises
    ------
    EmovoteError
        If the recipe is missing or invalid. The message names the recipe and the key.
    """
    if isinstance(source, Recipe | Mapping):
        data = source.to_dict() if isinstance(source, Recipe) else deepcopy(dict(source))
        origin = truncate_text(str(data.get("name", "recipe")))
    else:
        origin, path = os.fspath(source), _find_recipe_file(source)
        data = {"name": path.stem} | _read_toml(path)
    with _translate_errors(origin):
        for key, value in (overrides or {}).items():
            _apply_override(data, key.strip().split("."), value)
        recipe = parse_recipe(data)
        accepted_names = source.recognizers if isinstance(source, Recipe) else {}  # it may be a saved model's
        for name, recognizer in recipe.recognizers.items():
            if name not in accepted_names:
                validate_new_recognizer(name, recognizer)
        return recipe


def load_stored_recipe(table: Mapping[str, Any]) -> Recipe:
    """Parse the recipe of a saved model or run, without the checks that only a new recipe must pass."""
    with _translate_errors(table["name"]):
        return parse_recipe(deepcopy(dict(table)))


@contextmanager
def _translate_errors(origin: str) -> Iterator[None]:
    """Convert a schema violation to an `EmovoteError`, and prefix every message with `origin`."""
    with prefix_errors(origin):
        try:
            yield
        except ValidationError as error:
            raise EmovoteError(_format_validation_error(error)) from None


def find_recipe_path(source: RecipeSource) -> Path | None:
    return None if isinstance(source, Recipe | Mapping) else _find_recipe_file(source)


def with_voter_subset(recipe: Recipe, voters: Sequence[str], fusion: dict[str, Any], **changes: Any) -> Recipe:
    """Return a recipe whose only fusion combines `voters`, without the unused recognizers and feature sets.

    A recipe must have a recognizer. If all `voters` belong to the base model, the first recognizer remains, outside the
    fusion.
    """
    table = recipe.to_dict()
    recognizers = [name for name in voters if name in recipe.recognizers]
    if len(recognizers) == len(voters):
        table.pop("base_inputs", None)
    table["recognizers"] = {name: table["recognizers"][name] for name in recognizers or list(recipe.recognizers)[:1]}
    used_feature_sets = [
        *(entry["features"] for entry in table["recognizers"].values()),
        *table.get("base_inputs", {}).values(),
    ]
    required = {
        name for feature_set in used_feature_sets for name in list_feature_set_lineage(feature_set, table["features"])
    }
    table["features"] = {name: entry for name, entry in table["features"].items() if name in required}
    table["fusions"] = {"selected": {**fusion, "voters": list(voters)}}
    return load_stored_recipe(table | changes)


def with_pinned_extractors(recipe: Recipe, device: str) -> Recipe:
    """Return `recipe` with the options that make its extractors reproducible, such as an encoder's checksum."""
    pins: dict[str, Any] = {}
    for step in recipe.extractors:
        pins |= {f"features.{step.key}.{option}": value for option, value in get_pinned_options(step, device).items()}
    return load_recipe(recipe, pins) if pins else recipe


def get_pinned_options(step: Step, device: str) -> dict[str, Any]:
    return (
        step.build_component(device=device).pinned_options() if hasattr(step.component_class, "pinned_options") else {}
    )


def format_recipe(recipe: Recipe | Mapping[str, Any]) -> str:
    return tomli_w.dumps(_drop_none_values(recipe.to_dict() if isinstance(recipe, Recipe) else recipe))


def parse_value(text: str) -> Any:
    """Parse a command-line value as TOML, falling back to a plain string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        text = text.strip()
        # A shell strips the quotes from ["a","b"].
        is_list = text.startswith("[") and text.endswith("]")
        return [item.strip() for item in text[1:-1].split(",")] if is_list else text


def _find_recipe_file(source: str | os.PathLike[str]) -> Path:
    if Path(source).is_file():
        return Path(source)
    name = os.fspath(source).lower()
    if name in list_built_in_recipes():
        return list_built_in_recipes()[name]
    if Path(source).suffix:
        raise EmovoteError(f"{source}: no such recipe file.")
    raise make_unknown_name_error("recipe", name, list_built_in_recipes())


def _read_toml(path: Path) -> dict[str, Any]:
    lines = read_text(path, limit=_MAX_RECIPE_BYTES).replace("\xa0", " ").splitlines()
    try:
        return tomllib.loads("\n".join(lines))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise EmovoteError(f"{path}: invalid TOML: {error}.") from None


def _apply_override(table: Any, key: list[str], value: Any, parent_keys: tuple[str, ...] = ()) -> None:
    if not isinstance(table, dict):
        raise EmovoteError(f"{'.'.join(parent_keys)} is a value, so it has no key '{key[0]}'.")
    if len(key) == 1:
        table[key[0]] = value
    elif key[0] not in table and key[0] != "segmenter" and parent_keys in _CLOSED_TABLES:
        raise make_unknown_name_error(f"key of {parent_keys[0]}" if parent_keys else "key", key[0], table)
    else:
        _apply_override(table.setdefault(key[0], {}), key[1:], value, (*parent_keys, key[0]))


def _format_validation_error(error: ValidationError) -> str:
    # A misspelled key is also reported as missing. The misspelling is the cause, so it comes first.
    detail = min(error.errors(), key=lambda candidate: candidate["type"] != "extra_forbidden")
    location = [truncate_text(str(part)) for part in detail["loc"]]
    if detail["type"] == "extra_forbidden":
        return str(
            make_unknown_name_error(
                "key", ".".join(location), (FusionTable if len(location) > 1 else RecipeTable).model_fields
            )
        )
    if detail["type"] == "missing":
        return f"{'.'.join(location)} is missing; the keys present are: {format_list(map(str, detail['input']))}."
    if detail["type"] == "too_long":
        return (
            f"{'.'.join(location)} has {len(detail['input'])} entries, and the limit is {detail['ctx']['max_length']}."
        )
    return f"{'.'.join(location)} = {format_value(detail['input'])} is invalid: {detail['msg']}."


def _drop_none_values(table: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the None values recursively. TOML has no null, and an omitted key takes its default."""
    return {
        key: _drop_none_values(value) if isinstance(value, Mapping) else value
        for key, value in table.items()
        if value is not None
    }
