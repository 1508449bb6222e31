"""Recognize the train, dev and test partitions in column values, directory names and table names."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from emovote.core.errors import EmovoteError
from emovote.core.text import normalize_name, truncate_text
from emovote.corpus.columns.names import PARTITION_COLUMNS, find_columns
from emovote.corpus.records import RawRow

_PARTITION_BY_SPELLING = {
    **dict.fromkeys("train training trn trainset".split(), "train"),
    **dict.fromkeys("dev devel develop development val valid validate validation devset valset".split(), "dev"),
    **dict.fromkeys("test testing tst testset".split(), "test"),
    # Resolved to dev or test by `_resolve_partitions`.
    **dict.fromkeys("eval evaluation evalset".split(), "eval"),
}
_STOP_WORDS = frozenset("set data dataset split splits part audio wav wavs files clips public private".split())


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", normalize_name(name))


@lru_cache(maxsize=4096)
def parse_partition(name: str) -> str:
    """Return the partition that a whole cell or directory name denotes, such as `Test1` or `train_set`, or ""."""
    words = [word for word in _split_words(name) if word not in _STOP_WORDS]
    return _PARTITION_BY_SPELLING.get(words[0], "") if len(words) == 1 else ""


def find_partition_in_name(name: str) -> str:
    """Return the one partition that occurs in a name such as `emodb_train_fold_1`, or ""."""
    partitions = {_PARTITION_BY_SPELLING[word] for word in _split_words(name) if word in _PARTITION_BY_SPELLING}
    return partitions.pop() if len(partitions) == 1 else ""


def strip_partition(name: str) -> str:
    return ".".join(token for token in name.split(".") if not parse_partition(token))


def find_directory_partition(directory_names: Iterable[str]) -> str:
    return next(filter(None, map(parse_partition, directory_names)), "")


def is_partitioning(partitions: Collection[str]) -> bool:
    """Return whether the values partition a corpus. A single `Val` or `Dev` among other names is probably a speaker."""
    return "test" in partitions or len(set(partitions) - {""}) > 1 or "" not in partitions


def read_partitions(
    source: str, rows: Sequence[RawRow], columns: Collection[str], directory_partitions: Sequence[str]
) -> list[str] | None:
    """Return each row's partition, from a column or else from `directory_partitions`.

    A row without a partition gives "". A corpus without partitions gives None.
    """
    partitions_by_column = {}
    for column in find_columns(columns, PARTITION_COLUMNS):
        cells = [row.cells.get(column, "") for row in rows]
        partitions = _parse_partitions(cells)
        if partitions:
            _validate_train_partition(source, column, cells, partitions)
            partitions_by_column[column] = partitions
    if not partitions_by_column:
        return _parse_partitions(directory_partitions)
    (first_column, partitions), *others = partitions_by_column.items()
    for column, other_partitions in others:
        if other_partitions != partitions:
            raise EmovoteError(
                f"{source}: the columns '{first_column}' and '{column}' divide it into train and test differently. "
                "Name one in `ignore_columns`."
            )
    return partitions


def _validate_train_partition(source: str, column: str, cells: Sequence[str], partitions: Sequence[str]) -> None:
    """Reject an unrecognized value instead of `train`, because cross-validation would then train on the test set."""
    if "" in partitions and "train" not in partitions:
        raise EmovoteError(
            f"{source}: the column '{column}' has a test partition, but '{truncate_text(cells[partitions.index('')])}' "
            f'is not train, dev or test. Rename that value, or pass `ignore_columns="{column}"`.'
        )


def _parse_partitions(cells: Sequence[str]) -> list[str] | None:
    partitions = {cell: parse_partition(cell) for cell in set(cells)}
    if not any(partitions.values()) or not is_partitioning(set(partitions.values())):
        return None
    resolved = _resolve_partitions(partitions)
    return [resolved[cell] for cell in cells]


def _resolve_partitions(partitions: Mapping[str, str]) -> dict[str, str]:
    """Resolve `eval` to test, or to dev if a test partition exists. Without a train partition, blanks are train."""
    present = set(partitions.values())
    aliases = {"eval": "dev" if "test" in present else "test"}
    resolved = {cell: aliases.get(partition, partition) for cell, partition in partitions.items()}
    if "train" not in present and "" in resolved:
        resolved[""] = "train"
    return resolved
