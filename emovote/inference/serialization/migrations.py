"""Migrations of a stored model's state from earlier format versions."""

from typing import Any

import numpy as np

from emovote.core.storage.state import State

# For each component, the values of later options that reproduce its output in model formats 1 and 2.
_OPTIONS_UP_TO_FORMAT_2: dict[str, dict[str, Any]] = {
    "prosody": {
        "analysis": "reduced",
        "pitch_floor": 75.0,
        "pitch_ceiling": 900.0,
        "remove_jumps": False,
        "trim_silence": True,
    },
    "contours": {"step": 0.01, "pitch_floor": 65.0, "pitch_ceiling": 800.0, "remove_jumps": False},
    "mfcc": {"step": 0.01, "trim_silence": True},
    "encoder": {"precision": "bfloat16"},
}


def migrate_model(state: State, version: int) -> None:
    """Upgrade a model's `state` in place, from format `version` to the current one."""
    for source_version, migrate in _MIGRATIONS.items():
        if version <= source_version:
            migrate(state)


def _migrate_format_1(state: State) -> None:
    """Add the PNN's center counts: in format 1, each center was one training row."""
    for name, recognizer in state["recipe"]["recognizers"].items():
        if recognizer["classifier"] == "pnn":
            learned = state["classifiers"][name]["state"]
            learned["center_counts_"] = np.ones(len(learned["centers_"]), np.float32)


def _migrate_format_2(state: State) -> None:
    """Add the base model, provenance, prior, calibration and extractor options, which format 2 lacks."""
    state.update(narrowband_share=state["card"]["narrowband_share"], base=None, provenance=None, prior=None)
    for ensemble in state["panels"].values():
        ensemble["sharpness"] = 1.0
    for feature_set in state["recipe"]["features"].values():
        for step in feature_set["steps"]:
            feature_set[step] = _OPTIONS_UP_TO_FORMAT_2.get(step, {}) | feature_set[step]


def _migrate_format_3(state: State) -> None:
    """Add the task, intervals and selected features: in format 3, every model is a classifier on all features."""
    if state["base"]:
        _migrate_format_3(state["base"])
    state["task"] = {"kind": "classes", "names": state.pop("classes")}
    for ensemble in state["panels"].values():
        ensemble["margins"] = None
    for voter in state["classifiers"].values():
        voter["kept"] = None


def _migrate_format_4(state: State) -> None:
    """Add the baseline parameters and the class positions, which format 4 lacks."""
    state.update(baseline=None, class_positions=None)


# Each function upgrades the format of its key to the next one.
_MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2, 3: _migrate_format_3, 4: _migrate_format_4}
