"""Recipes for adaptation: training that starts from a saved model, the base model."""

from itertools import count
from typing import Any

from emovote.recipes.loading import load_stored_recipe
from emovote.recipes.recipe import Recipe, Step


def build_adaptation_recipe(base: Recipe) -> Recipe:
    """Build the default adaptation recipe: a ridge recognizer per feature set of `base`, which suits small corpora."""
    table, recognizers = base.to_dict(), {}
    for name, recognizer in base.recognizers.items():
        if recognizer.chain[-1].traits.gives == "vectors":
            recognizers[f"{recognizer.features}-ridge"] = {"features": recognizer.features, "classifier": "ridge"}
        else:
            recognizers[name] = table["recognizers"][name]
    return load_stored_recipe(
        {
            "name": "adapted",
            # Without this augmentation, the new recognizers would reject telephone audio that the base model accepts.
            "augment": ["telephone"] if "telephone" in base.augment else [],
            **{key: table[key] for key in ("speaker_normalization", "segmenter", "features")},
            "recognizers": recognizers,
            "fusions": {"corpus-alone": {"rule": "logistic" if len(recognizers) > 1 else "sum"}},
        }
    )


def with_base_inputs(recipe: Recipe, base: Recipe) -> Recipe:
    """Return `recipe` extended with the extractors of `base`. An extractor that both use runs only once."""
    table = recipe.to_dict()
    table["base_inputs"] = {step.key: _ensure_feature_set(step, table["features"]) for step in base.extractors}
    for recognizer in table["recognizers"].values():
        if recognizer["inner"] == "none":  # its weight against the base model needs out-of-fold votes
            recognizer["inner"] = "holdout"
    return load_stored_recipe(table)


def _ensure_feature_set(extractor: Step, feature_sets: dict[str, Any]) -> str:
    """Return the name of a feature set that starts with `extractor`, adding one to `feature_sets` if necessary."""
    for name, entry in feature_sets.items():
        if entry["steps"][:1] == [extractor.name] and entry[extractor.name] == extractor.options:
            return name
    name = next(f"for-base-{index}" for index in count(1) if f"for-base-{index}" not in feature_sets)
    feature_sets[name] = {"steps": [extractor.name], extractor.name: dict(extractor.options)}
    return name
