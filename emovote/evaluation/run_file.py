"""Serialization of a run. One file in its directory holds all of it; the other files are derived from that one."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from emovote.core.errors import EmovoteError
from emovote.core.storage.state import State, read_versioned_state, write_state
from emovote.corpus.records import DataIssue, Utterance
from emovote.evaluation.held_out_votes import Fold, serialize_issue
from emovote.evaluation.run import Run
from emovote.tasks import deserialize_task, serialize_task

FORMAT_VERSION = 3
STATE_FILE = "probabilities.safetensors"
_KIND = "emovote run"


def save_run(run: Run, directory: Path) -> None:
    state = {
        "corpus": run.corpus,
        "task": serialize_task(run.task),
        "recipe": run.recipe,
        "split": run.split,
        "seed": run.seed,
        "utterances": _serialize_utterances(run.utterances),
        "folds": [_serialize_fold(fold) for fold in run.folds],
        "left_out": [serialize_issue(issue) for issue in run.left_out],
        "notes": run.notes,
        "costs": run.costs,
        "dev": _serialize_fold(run.dev) if run.dev else None,
        "confounds": run.confounds,
        "later_folds": [[_serialize_fold(fold) for fold in folds] for folds in run.later_folds],
        "versions": run.versions,
        "known_corpora": run.known_corpora,
        "ratings": {
            target: np.array([utterance.ratings[target] for utterance in run.utterances])
            for target in run.utterances[0].ratings
        },
    }
    write_state(directory / STATE_FILE, state, kind=_KIND, version=FORMAT_VERSION)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Load a run that `evaluate` wrote, in this or any earlier release.

    Parameters
    ----------
    path : str or path-like
        The run's directory.

    Returns
    -------
    Run
    """
    directory = Path(path)
    if not (directory / STATE_FILE).is_file():
        cause = f"it has no {STATE_FILE}" if directory.exists() else "there is no such directory"
        raise EmovoteError(f"{directory}: this is not a run; {cause}. Create one with 'emovote evaluate'.")
    state, version = read_versioned_state(directory / STATE_FILE, kind=_KIND, max_version=FORMAT_VERSION)
    try:
        _migrate_run(state, version)
        return _deserialize_run(state, directory)
    except (KeyError, TypeError, IndexError) as error:
        raise EmovoteError(f"{directory / STATE_FILE}: the run's content is incomplete ({error!r}).") from None


def _deserialize_run(state: State, path: Path) -> Run:
    return Run(
        corpus=state["corpus"],
        task=deserialize_task(state["task"]),
        recipe=state["recipe"],
        split=state["split"],
        seed=state["seed"],
        utterances=_deserialize_utterances(state["utterances"], state["ratings"]),
        folds=[_deserialize_fold(fold) for fold in state["folds"]],
        left_out=[
            DataIssue(file=issue["file"], kind=issue["kind"], reason=issue["reason"]) for issue in state["left_out"]
        ],
        notes=state["notes"],
        costs=state["costs"],
        path=path,
        dev=_deserialize_fold(state["dev"]) if state["dev"] else None,
        confounds=state["confounds"],
        later_folds=[[_deserialize_fold(fold) for fold in folds] for folds in state["later_folds"]],
        versions=state["versions"],
        known_corpora=state["known_corpora"],
    )


def _serialize_utterances(utterances: list[Utterance]) -> dict[str, list[Any]]:
    """Return one list per column. Table cells, raters' votes and in-memory audio are not stored."""
    return {
        "id": [utterance.id for utterance in utterances],
        "file": [utterance.file for utterance in utterances],
        "label": [utterance.label for utterance in utterances],
        "start": [utterance.start for utterance in utterances],
        "end": [utterance.end for utterance in utterances],
        "speaker": [utterance.speaker for utterance in utterances],
        "gender": [utterance.gender for utterance in utterances],
        "group": [utterance.group for utterance in utterances],
        "fold": [utterance.fold for utterance in utterances],
        "channel": [utterance.channel for utterance in utterances],
        "track": [utterance.track for utterance in utterances],
        "corpus": [utterance.corpus for utterance in utterances],
    }


def _deserialize_utterances(columns: dict[str, list[Any]], ratings: dict[str, np.ndarray]) -> list[Utterance]:
    ratings_by_target = {target: values.tolist() for target, values in ratings.items()}
    return [
        Utterance(
            id=columns["id"][index],
            file=columns["file"][index],
            label=columns["label"][index],
            start=columns["start"][index],
            end=columns["end"][index],
            speaker=columns["speaker"][index],
            gender=columns["gender"][index],
            group=columns["group"][index],
            fold=columns["fold"][index],
            channel=columns["channel"][index],
            track=columns["track"][index],
            corpus=columns["corpus"][index],
            ratings={target: values[index] for target, values in ratings_by_target.items()},
        )
        for index in range(len(columns["id"]))
    ]


def _serialize_fold(fold: Fold) -> State:
    return {
        "name": fold.name,
        "train": fold.train,
        "test": fold.test,
        "inner": fold.inner,
        "votes": fold.votes,
        "fused": fold.fused,
        "panels": fold.panels,
        "segments": fold.segments,
        "refusals": fold.refusals,
        "best": fold.best,
        "kept": fold.kept,
        "margins": fold.margins,
    }


def _deserialize_fold(state: State) -> Fold:
    return Fold(
        name=state["name"],
        train=state["train"],
        test=state["test"],
        inner=state["inner"],
        votes=state["votes"],
        fused=state["fused"],
        panels=state["panels"],
        segments=state["segments"],
        refusals=state["refusals"],
        best=state["best"],
        kept=state["kept"],
        margins=state["margins"],
    )


def _migrate_run(state: State, version: int) -> None:
    """Upgrade a run's `state` in place, from format `version` to the current one."""
    for source_version, migrate in {1: _migrate_format_1, 2: _migrate_format_2}.items():
        if version <= source_version:
            migrate(state)


def _migrate_format_1(state: State) -> None:
    """Add what format 1 lacks: rejections, the dev set, confounds, channels and tracks."""
    state.update(dev=None, confounds=[])
    utterance_count = len(state["utterances"]["id"])
    state["utterances"].update(channel=[None] * utterance_count, track=[None] * utterance_count)
    for fold in state["folds"]:
        fold.update(refusals={}, best="")


def _migrate_format_2(state: State) -> None:
    """Add what format 2 lacks: regression, repeats and several corpora."""
    state["task"] = {"kind": "classes", "names": state.pop("classes")}
    state.update(ratings={}, later_folds=[], versions={}, known_corpora=[])
    state["utterances"]["corpus"] = [""] * len(state["utterances"]["id"])
    for fold in filter(None, [*state["folds"], state["dev"]]):
        fold.update(kept={}, margins=None)
