"""Parse corpus options from a caller or a corpus.toml, and resolve which options apply to which corpus."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.text import read_text
from emovote.corpus.columns.time_parsing import TIME_UNITS
from emovote.corpus.datasets.download import ARCHIVES
from emovote.corpus.files import make_absolute, resolve_path
from emovote.corpus.records import DEFAULT_CORPUS_OPTIONS, CorpusOptions, CorpusSource
from emovote.corpus.tables.objects import DATA_FRAME, is_data_frame

CONFIG_FILE_NAME = "corpus.toml"

_MAX_CONFIG_BYTES = 2**20
_OPTION_NAMES = [option.name for option in fields(CorpusOptions)]
_LIST_OPTIONS = ("classes", "drop", "exclude", "ignore_columns", "table", "tier", "target")
# A corpus.toml also accepts the command line's names.
_ALIASES = {"map": "merge", "ignore_column": "ignore_columns"}


@dataclass(frozen=True)
class CorpusConfig:
    """One corpus's source and options. `file` is the corpus.toml that declared them, if any."""

    source: CorpusSource
    name: str
    options: CorpusOptions = DEFAULT_CORPUS_OPTIONS
    file: Path | None = None

    @property
    def source_name(self) -> str:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else DATA_FRAME


def parse_options(values: Mapping[str, Any]) -> CorpusOptions:
    """Validate options from a caller or a corpus.toml. A list option also accepts comma-separated text."""
    for key in values:
        if key not in _OPTION_NAMES:
            raise make_unknown_name_error("argument", key, _OPTION_NAMES)
    return CorpusOptions(
        **{key: _parse_option(key, value) for key, value in values.items() if value is not None and value != ""}
    )


def _parse_option(key: str, value: Any) -> Any:
    if key in _LIST_OPTIONS:
        return _parse_names(key, value)
    if key == "label" and isinstance(value, list | tuple):
        return ",".join(_parse_names(key, value))
    if key == "merge":
        _validate_option(key, value, isinstance(value, Mapping), "a table from old labels to new ones")
        return {str(old): str(new) for old, new in value.items()}
    if key == "first_channel":
        _validate_option(key, value, value in (0, 1), "0 or 1")
        return int(value)
    if key == "time_unit":
        value = {"seconds": "s", "milliseconds": "ms"}.get(str(value), value)
        _validate_option(key, value, value in TIME_UNITS, "s, ms or samples")
    _validate_option(key, value, isinstance(value, str | os.PathLike), "text")
    return Path(value) if key == "audio" else str(value)


def _parse_names(key: str, value: Any) -> list[str]:
    if isinstance(value, str):
        value = [value] if key in ("exclude", "ignore_columns") else value.split(",")
    _validate_option(key, value, hasattr(value, "__iter__") and not isinstance(value, Mapping), "a list of names")
    return [name for name in map(str.strip, map(str, value)) if name]


def _validate_option(key: str, value: Any, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise EmovoteError(f"`{key}` must be {expected}; got {value!r}.")


def resolve_configs(sources: Sequence[CorpusSource], caller_options: CorpusOptions) -> list[CorpusConfig]:
    """Return one configuration per source.

    `caller_options` apply to the sources without a corpus.toml. If every source has one, they override it.
    `classes`, `drop` and `merge` are left to the loader, because they apply to all corpora together.
    """
    caller_options = replace(caller_options, classes=(), drop=(), merge={})
    configs = [_resolve_config(source) for source in sources]
    common_options = CorpusOptions(
        group=caller_options.group, exclude=caller_options.exclude, target=caller_options.target
    )
    overrides = caller_options if all(config.file for config in configs) else common_options
    return [
        replace(config, options=_override_options(config.options, overrides) if config.file else caller_options)
        for config in configs
    ]


def _override_options(options: CorpusOptions, overrides: CorpusOptions) -> CorpusOptions:
    changes = {key: value for key, value in vars(overrides).items() if value or value == 0}
    changes["exclude"] = [*options.exclude, *overrides.exclude]
    return replace(options, **changes)


def _resolve_config(source: CorpusSource) -> CorpusConfig:
    if is_data_frame(source):
        return CorpusConfig(source, DATA_FRAME)
    if not isinstance(source, str | os.PathLike):
        raise EmovoteError(f"A corpus must be a path, a dataset name or a DataFrame; got {type(source).__name__}.")
    path = Path(source)
    if (path / CONFIG_FILE_NAME).is_file():
        path /= CONFIG_FILE_NAME
    if path.suffix.lower() == ".toml" and path.is_file():
        return _read_config(path)
    return CorpusConfig(source, make_absolute(path).name)


def _read_config(path: Path) -> CorpusConfig:
    """Read a corpus.toml. Paths are relative to its directory, which is also the default `source`."""
    text, directory = read_text(path, limit=_MAX_CONFIG_BYTES), make_absolute(path).parent
    try:
        entries = {_normalize_option_name(key): value for key, value in tomllib.loads(text).items()}
        source = str(entries.pop("source", "."))
        name = str(entries.pop("name", directory.name if path.name == CONFIG_FILE_NAME else path.stem))
        options = parse_options(entries)
    except (tomllib.TOMLDecodeError, EmovoteError, RecursionError) as error:
        raise EmovoteError(f"{path}: {error}") from None
    if options.audio:
        options = replace(options, audio=resolve_path(directory, str(options.audio)))
    return CorpusConfig(_resolve_source(directory, source), name, options, make_absolute(path))


def _normalize_option_name(key: str) -> str:
    name = key.replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in (*_OPTION_NAMES, "source", "name"):
        raise make_unknown_name_error("setting", key, {*_OPTION_NAMES, "source", "name", "map"} - {"merge"})
    return name


def _resolve_source(directory: Path, source: str) -> str | Path:
    path = resolve_path(directory, source)
    return source if source.lower() in ARCHIVES and not path.exists() else path
