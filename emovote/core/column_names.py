"""The column names that result tables reserve. A recognizer or a target must not overwrite such a column."""

from emovote.core.text import normalize_name

# They describe a row of `predictions.csv` or of `predict`, in every task.
METADATA_COLUMNS = frozenset(
    "utterance file start end speaker fold corpus channel track overlap text error lost_seconds".split()
)
# They hold the prediction or the ground truth, so a target may have such a name, but a recognizer may not.
_PREDICTION_COLUMNS = frozenset(
    "label predicted best-single arousal arousal_low arousal_high valence valence_low valence_high".split()
) | {"speaker_baseline"}
_PROBABILITY_PREFIX = "p_"


def is_reserved_column(name: str) -> bool:
    """Return whether a result table can have a column of this name, in any letter case."""
    name = normalize_name(name)
    return name in METADATA_COLUMNS or name in _PREDICTION_COLUMNS or name.startswith(_PROBABILITY_PREFIX)


def get_vote_column(recognizer: str) -> str:
    """Return the column of a recognizer's label. Only a model or run saved by an earlier release needs the prefix."""
    return f"vote:{recognizer}" if is_reserved_column(recognizer) else recognizer
