"""The schema of a recipe file, and its validation against the component registry."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from inspect import signature
from itertools import pairwise
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from emovote.audio.dsp.augmentation import AUGMENTATIONS
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.core.column_names import is_reserved_column
from emovote.core.contracts import NonNegative, get_role, parse_component_options
from emovote.core.errors import EmovoteError, format_value, make_unknown_name_error
from emovote.core.text import normalize_name
from emovote.fusion.engine import RankBy
from emovote.recipes.recipe import (
    ADAPTED,
    BASE_VOTERS,
    AdaptedFusionConfig,
    FusionConfig,
    Recipe,
    Recognizer,
    Step,
    resolve_weights,
)
from emovote.recipes.registry import find_component

_RUN_OPTIONS = ("device", "random_state")
# A feed-forward layer's width over the hidden size, in every published Whisper and wav2vec2 architecture.
_FEED_FORWARD_RATIO = 4

Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]{0,79}$")]
# A case-insensitive built-in name, such as a component or a rule.
Keyword = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
Table = dict[str, Any]


class FeatureSetTable(BaseModel):
    """An extractor or a `base` feature set, followed by transforms. A step's options are under the step's name."""

    model_config = ConfigDict(extra="allow")
    base: str | None = None
    steps: list[Keyword] = []


class RecognizerTable(BaseModel):
    """Additional keys are the classifier's options."""

    model_config = ConfigDict(extra="allow")
    features: str
    classifier: Keyword
    inner: Literal["folds", "holdout", "none"] = "folds"
    keep_features: Annotated[int, Field(ge=1)] | None = None


class FusionTable(BaseModel):
    model_config = ConfigDict(extra="forbid")
    rule: Keyword = "sign"
    voters: Annotated[list[str], Field(min_length=1)] = ["*"]
    weights: Keyword | list[NonNegative] = "equal"
    expected: dict[str, NonNegative] = {}
    ties: Literal["best", "listed"] = "best"
    rank_by: RankBy = "uar"
    best_per_features: Annotated[int, Field(ge=1)] | None = None


class RecipeTable(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = "custom"
    description: str = ""
    inner_folds: Annotated[int, Field(ge=2, le=100)] = 4
    augment: list[Keyword] = []
    speaker_normalization: bool = False
    segmenter: Table = {}
    base_inputs: dict[str, str] = {}
    features: Annotated[dict[Name, FeatureSetTable], Field(min_length=1)]
    recognizers: Annotated[dict[Name, RecognizerTable], Field(min_length=1, max_length=200)]
    fusions: Annotated[dict[Name, FusionTable], Field(min_length=1)]


def parse_recipe(data: Mapping[str, Any]) -> Recipe:
    """Validate a recipe's table and fill in the defaults. A schema violation raises pydantic's `ValidationError`."""
    table = RecipeTable.model_validate(data).model_dump()
    for augmentation in table["augment"]:
        if augmentation not in AUGMENTATIONS:
            raise make_unknown_name_error("augmentation", augmentation, AUGMENTATIONS)
    with prefix_errors("segmenter"):
        table["segmenter"] = _fill_defaults(Segmentation, table["segmenter"])
    chains = _parse_feature_sets(table["features"])
    recognizers, fusions = {}, {}
    for name, entry in table["recognizers"].items():
        with prefix_errors(f"recognizers.{name}"):
            recognizers[name] = _parse_recognizer(name, entry, chains)
    for name, entry in table["fusions"].items():
        with prefix_errors(f"fusions.{name}"):
            fusions[name] = _parse_fusion(entry, recognizers, BASE_VOTERS if table["base_inputs"] else ())
    base_inputs = {key: chains[_resolve_feature_set(name, chains)][0] for key, name in table["base_inputs"].items()}
    if base_inputs:
        fusions = _add_adapted_fusion(fusions, recognizers)
    else:
        del table["base_inputs"]
    return Recipe(
        table["name"],
        table["inner_folds"],
        tuple(table["augment"]),
        table["speaker_normalization"],
        Segmentation(**table["segmenter"]),
        MappingProxyType(recognizers),
        MappingProxyType(fusions),
        MappingProxyType(base_inputs),
        table,
    )


def validate_new_recognizer(name: str, recognizer: Recognizer) -> None:
    """Apply the checks from which the recipes of saved models and runs are exempt, so that those keep opening."""
    if is_reserved_column(name):
        raise EmovoteError(f"recognizers.{name}: '{name}' is reserved for a result column. Choose another name.")
    with prefix_errors(f"features.{recognizer.features}"):
        _validate_encoder_part(recognizer.chain)


def _validate_encoder_part(chain: Sequence[Step]) -> None:
    """Reject a `part` whose columns cross the boundary between an encoder's `course` and its other statistics."""
    extractor, *transforms = chain
    part = next((step for step in transforms if step.name not in ("zscore", "robust")), None)
    if extractor.name != "encoder" or not extractor.options["course"] or part is None or part.name != "part":
        return
    options, part_number, part_count = extractor.options, part.options["number"], part.options["of"]
    # Each block is as wide as the means. The course is the last block.
    block_count = 2 + options["deviations"] + _FEED_FORWARD_RATIO * options["neurons"]
    if part_count > 1 and (part_number - 1) * block_count < (block_count - 1) * part_count < part_number * block_count:
        extra_statistics = [name for name in ("neurons", "deviations") if options[name]]
        raise EmovoteError(
            f"part {part_number} of {part_count} would mix the encoder's course with its other statistics: with "
            f"{' and '.join([*extra_statistics, 'course'])}, the course is part {block_count} of {block_count}. "
            "Use that part, or compute the other statistics in a feature set with its own encoder step."
        )


def parse_step(key: str, name: str, options: Any) -> Step:
    return Step(key, name, MappingProxyType(_fill_defaults(find_component(name), options)))


def _parse_feature_sets(tables: dict[str, Table]) -> dict[str, tuple[Step, ...]]:
    """Return each feature set's chain of steps, starting with its extractor."""
    steps, chains = {}, {}
    for name, entry in tables.items():
        with prefix_errors(f"features.{name}"):
            entry["base"] = _resolve_feature_set(entry["base"], tables) if entry["base"] else None
            steps[name] = _parse_steps(name, entry)
    for name in tables:
        with prefix_errors(f"features.{name}"):
            chains[name] = tuple(step for member in list_feature_set_lineage(name, tables) for step in steps[member])
            _validate_chain(chains[name])
    return chains


def list_feature_set_lineage(name: str, tables: Mapping[str, Table]) -> list[str]:
    """Return the feature set `name` preceded by its base feature sets, the root first."""
    names = [name]
    while base := tables[names[0]]["base"]:
        if base in names:
            raise EmovoteError(f"The feature set '{base}' is its own base.")
        names.insert(0, base)
    return names


def _parse_steps(feature_set: str, entry: Table) -> list[Step]:
    valid_keys = [*FeatureSetTable.model_fields, *entry["steps"]]
    for key in entry:
        if key not in valid_keys:
            raise make_unknown_name_error("key", key, valid_keys)
    if len(set(entry["steps"])) < len(entry["steps"]):
        raise EmovoteError("steps must name each component only once.")
    steps = []
    for name in entry["steps"]:
        with prefix_errors(name):
            steps.append(parse_step(f"{feature_set}.{name}", name, entry.get(name, {})))
        entry[name] = dict(steps[-1].options)
    return steps


def _validate_chain(chain: tuple[Step, ...]) -> None:
    if not chain:
        raise EmovoteError("steps must name an extractor and then any transforms.")
    _validate_role(chain[0], "extractor")
    for previous, step in pairwise(chain):
        _validate_successor(step, "transform", previous)


def _parse_recognizer(name: str, entry: Table, chains: Mapping[str, tuple[Step, ...]]) -> Recognizer:
    entry["features"] = _resolve_feature_set(entry["features"], chains)
    chain = chains[entry["features"]]
    options = {key: value for key, value in entry.items() if key not in RecognizerTable.model_fields}
    classifier = parse_step(name, entry["classifier"], options)
    _validate_successor(classifier, "classifier", chain[-1])
    if entry["keep_features"] and classifier.traits.takes != "vectors":
        raise EmovoteError(f"keep_features needs vectors, but '{classifier.name}' takes frames.")
    entry.update(classifier.options)
    return Recognizer(entry["features"], chain, classifier, entry["inner"], entry["keep_features"])


def _parse_fusion(entry: Table, recognizers: Mapping[str, Recognizer], base_voters: Sequence[str]) -> FusionConfig:
    voters = _match_voters(entry["voters"], recognizers, base_voters)
    for name in entry["expected"]:
        if name not in recognizers and name not in base_voters:
            raise make_unknown_name_error("recognizer", name, recognizers)
    weights = resolve_weights(entry["rule"], entry["weights"], entry["expected"], voters)
    if entry["best_per_features"] and not set(voters) <= set(recognizers):
        raise EmovoteError("best_per_features cannot be used with the base model's voters: they have no feature set.")
    if isinstance(weights, tuple) and (len(weights) != len(voters) or not any(weights)):
        raise EmovoteError(
            f"its {len(voters)} voters need {len(voters)} weights, not all 0; got {format_value(list(weights))}."
        )
    config = FusionConfig(entry["rule"], voters, weights, entry["ties"], entry["rank_by"], entry["best_per_features"])
    if config.build_fusion().must_learn or config.best_per_features:
        for voter in voters:
            if voter in recognizers and recognizers[voter].inner == "none":
                raise EmovoteError(f"it learns from inner votes, but '{voter}' has inner = \"none\".")
    return config


def _add_adapted_fusion(
    fusions: Mapping[str, FusionConfig], recognizers: Mapping[str, Recognizer]
) -> dict[str, FusionConfig]:
    """Prepend a fusion of the base model's voters with the first fusion's, unless that already includes one."""
    for name in (*recognizers, *fusions):
        if normalize_name(name) in (*BASE_VOTERS, ADAPTED):
            raise EmovoteError(f"The name '{name}' is reserved when `base` is set. Choose another name.")
    first_fusion = next(iter(fusions.values()))
    if not set(first_fusion.voters).isdisjoint(BASE_VOTERS):
        return dict(fusions)
    return {ADAPTED: AdaptedFusionConfig.from_fusion(first_fusion), **fusions}


def _match_voters(
    patterns: list[str], recognizers: Mapping[str, Recognizer], base_voters: Sequence[str]
) -> tuple[str, ...]:
    """Expand `patterns` to voter names, in order. The wildcard `*` matches only the recipe's own recognizers."""
    voters = []
    for pattern in patterns:
        matches = [name for name in recognizers if fnmatchcase(normalize_name(name), normalize_name(pattern))]
        matches += [name for name in base_voters if name == normalize_name(pattern)]
        if not matches:
            raise make_unknown_name_error("recognizer", pattern, recognizers)
        voters += matches
    return tuple(dict.fromkeys(voters))


def _resolve_feature_set(query: str, names: Mapping[str, Any]) -> str:
    if query in names:
        return query
    for name in names:
        if normalize_name(name) == normalize_name(query):
            return name
    raise make_unknown_name_error("feature set", query, names)


def _validate_role(step: Step, role: str) -> None:
    if get_role(step.component_class) != role:
        raise EmovoteError(
            f"'{step.name}' cannot be the {role} here, since its role is {get_role(step.component_class)}."
        )


def _validate_successor(step: Step, role: str, previous: Step) -> None:
    _validate_role(step, role)
    takes, gives = step.traits.takes, previous.traits.gives
    if takes != gives:
        raise EmovoteError(f"'{step.name}' takes {takes}, but the preceding step '{previous.name}' gives {gives}.")


def _fill_defaults(component_class: type, options: Any) -> Table:
    if not isinstance(options, dict):
        raise EmovoteError(f"expected a table of options; got {format_value(options)}.")
    if any(name in options for name in _RUN_OPTIONS):
        raise EmovoteError("'random_state' and 'device' are not recipe keys. Set `seed` or `device` for the whole run.")
    parameters = signature(component_class).parameters.values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty and parameter.name not in _RUN_OPTIONS
    }
    return defaults | parse_component_options(component_class, options)


@contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    try:
        yield
    except EmovoteError as error:
        raise EmovoteError(f"{key}: {error}") from None
