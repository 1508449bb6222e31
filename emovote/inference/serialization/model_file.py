"""The model file format: JSON and arrays. Components are stored by registered name, so loading runs no code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from emovote.core.errors import EmovoteError
from emovote.core.storage.state import State, get_state, read_versioned_state, set_state, write_state
from emovote.corpus.labels import match_class
from emovote.inference.baseline.parameters import BaselineParameters
from emovote.inference.serialization.migrations import migrate_model
from emovote.inference.serialization.provenance import Provenance
from emovote.recipes.loading import load_recipe, load_stored_recipe
from emovote.recipes.recipe import BASE_VOTERS, Recipe, Step
from emovote.tasks import deserialize_task, serialize_task
from emovote.training.ensemble import Ensemble
from emovote.training.fitted import FittedRecipe, build_unfitted_voter

FORMAT_VERSION = 5
BUILT_IN_MODEL_NAME = "built-in"
POSITION_NAMES = ("arousal", "valence")
_KIND = "emovote model"


@dataclass(frozen=True)
class StoredModel:
    """The content of a model file.

    Attributes
    ----------
    fitted : FittedRecipe
    card : dict
        The model card: training data, cross-validation scores and library versions.
    provenance : Provenance or None
        None in formats 1 and 2.
    prior : dict of str to float or None
        The default class prior. None is uniform.
    baseline_parameters : BaselineParameters or None
        The distribution of exactly this model's scores. None selects the default parameters.
    class_positions : dict of str to (float, float) or None
        The arousal and the valence of each class, from -1 to 1. With them, every prediction has these two values.
    """

    fitted: FittedRecipe
    card: dict[str, Any]
    provenance: Provenance | None
    prior: dict[str, float] | None = None
    baseline_parameters: BaselineParameters | None = None
    class_positions: dict[str, tuple[float, float]] | None = None

    @property
    def neutral_index(self) -> int | None:
        """The index of the neutral class, or None if there is none."""
        label = None if self.fitted.task.corpus_options.get("target") else match_class("neutral", self.fitted.classes)
        return None if label is None else self.fitted.classes.index(label)

    def with_baseline_and_positions(
        self, baseline_parameters: BaselineParameters | None, class_positions: Mapping[str, Sequence[float]] | None
    ) -> "StoredModel":
        """Return a copy with these two attributes. Raise `EmovoteError` unless they fit the model's classes."""
        classes, positions = self.fitted.classes, None
        if baseline_parameters and not baseline_parameters.matches_classes(len(classes), self.neutral_index):
            raise EmovoteError(f"the baseline parameters do not fit the classes {', '.join(classes)}.")
        if class_positions:
            positions = {match_class(name, classes) or name: (a, v) for name, (a, v) in class_positions.items()}
            if set(positions) != set(classes) or not all(-1 <= x <= 1 for pair in positions.values() for x in pair):
                raise EmovoteError(f"the class positions must be from -1 to 1, for the classes {', '.join(classes)}.")
        return replace(self, baseline_parameters=baseline_parameters, class_positions=positions)

    def with_overrides(self, overrides: dict[str, Any]) -> "StoredModel":
        """Override recipe keys that do not affect the learned state, such as an encoder's path."""
        return replace(self, fitted=replace(self.fitted, recipe=load_recipe(self.fitted.recipe, overrides)))


def get_built_in_model_path() -> Path:
    return Path(str(files("emovote.inference").joinpath("data", f"{BUILT_IN_MODEL_NAME}.emovote")))


def write_model(path: Path, model: StoredModel) -> None:
    provenance = _serialize_provenance(model.provenance) if model.provenance else None
    state = _serialize_fitted_recipe(model.fitted) | {
        "card": model.card,
        "provenance": provenance,
        "prior": model.prior,
        "baseline": model.baseline_parameters and model.baseline_parameters.to_dict(),
        "class_positions": model.class_positions,
    }
    write_state(path, state, kind=_KIND, version=FORMAT_VERSION)


def read_model(path: Path, device: str) -> StoredModel:
    """Load the model at `path` onto `device`, migrating an earlier format. Raise `EmovoteError` if it is invalid."""
    if not path.is_file():
        cause = "expected a model file, but this is a directory" if path.is_dir() else "no such file"
        raise EmovoteError(f"{path}: {cause}. Create a model with 'emovote train'.")
    state, version = read_versioned_state(path, kind=_KIND, max_version=FORMAT_VERSION)
    try:
        migrate_model(state, version)
        provenance = _deserialize_provenance(state["provenance"]) if state["provenance"] else None
        model = StoredModel(_deserialize_fitted_recipe(state, device), state["card"], provenance, state["prior"])
        baseline_parameters = state["baseline"] and BaselineParameters.from_dict(state["baseline"])
        return model.with_baseline_and_positions(baseline_parameters, state["class_positions"])
    except EmovoteError as error:
        raise EmovoteError(f"{path}: {error}") from None
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise EmovoteError(f"{path}: the model's content is incomplete ({error!r}).") from None


def _serialize_provenance(provenance: Provenance) -> State:
    return {
        "recordings": provenance.recordings,
        "speakers": provenance.speakers,
        "all_named": provenance.has_all_speakers,
        "complete": provenance.is_complete,
    }


def _deserialize_provenance(state: State) -> Provenance:
    return Provenance(
        recordings=state["recordings"],
        speakers=state["speakers"],
        has_all_speakers=state["all_named"],
        is_complete=state["complete"],
    )


def _serialize_fitted_recipe(fitted: FittedRecipe) -> State:
    return {
        "recipe": fitted.recipe.to_dict(),
        "task": serialize_task(fitted.task),
        "narrowband_share": fitted.narrowband_fraction,
        "extractor_versions": _get_extractor_versions(fitted.recipe),
        "transforms": {key: get_state(transform) for key, transform in fitted.transforms.items()},
        "classifiers": {name: voter.to_state() for name, voter in fitted.voters.items()},
        "panels": {name: _serialize_ensemble(ensemble) for name, ensemble in fitted.ensembles.items()},
        "base": _serialize_fitted_recipe(fitted.base) if fitted.base else None,
    }


def _serialize_ensemble(ensemble: Ensemble) -> State:
    fusion = get_state(ensemble.fusion)
    return {
        "voters": ensemble.voters,
        "state": fusion,
        "sharpness": ensemble.inverse_temperature,
        "margins": ensemble.interval_half_widths,
    }


def _get_extractor_versions(recipe: Recipe) -> dict[str, int]:
    return {step.name: step.traits.version for step in recipe.extractors}


def _deserialize_fitted_recipe(state: State, device: str) -> FittedRecipe:
    recipe = load_stored_recipe(state["recipe"])
    recipe.require_extras()
    if state["extractor_versions"] != _get_extractor_versions(recipe):
        raise EmovoteError(
            "the model was trained with another version of an extractor. Install that version, or retrain."
        )
    base = _deserialize_fitted_recipe(state["base"], device) if state["base"] else None
    task = deserialize_task(state["task"])
    build_component = partial(Step.build_component, device=device)
    transforms, voters, ensembles = {}, {}, {}
    for step in (step for recognizer in recipe.recognizers.values() for step in recognizer.chain[1:]):
        transforms[step.key] = set_state(build_component(step), state["transforms"][step.key])
    for name in (*(BASE_VOTERS if base else ()), *recipe.recognizers):
        voters[name] = build_unfitted_voter(recipe, task, base, name, build_component).load_state(
            state["classifiers"][name]
        )
    for name, config in recipe.fusions.items():
        stored = state["panels"][name]
        fusion = set_state(task.build_fusion_from_config(config), stored["state"])
        ensembles[name] = Ensemble(stored["voters"], fusion, stored["sharpness"], stored["margins"])
    return FittedRecipe(recipe, task, state["narrowband_share"], transforms, voters, ensembles, base)
