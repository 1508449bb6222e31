"""Command-line options: those derived from the declarations, the shared arguments, and the parsers of their values."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from emovote.core.errors import EmovoteError
from emovote.core.options import OptionSpec

Command = Callable[..., None]

_CORPUS_HELP = "A directory, a table (CSV, xlsx, Parquet, JSON), a corpus.toml, or a name to download: emodb, ravdess."

CorpusArgument = Annotated[str, Argument(help=_CORPUS_HELP, metavar="CORPUS")]
CorporaArgument = Annotated[list[str], Argument(help=_CORPUS_HELP, metavar="CORPUS")]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="A directory that evaluate wrote.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]


def add_options(specs: Mapping[str, OptionSpec]) -> Callable[[Command], Command]:
    """Add declared options to a command. Its `**` parameter receives their values as `emovote.api` takes them."""

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            parsed = {name: parse(arguments[name]) for name, parse in _VALUE_PARSERS.items() if arguments.get(name)}
            command(**arguments | parsed)

        parameters = [p for p in signature(command).parameters.values() if p.kind is not Parameter.VAR_KEYWORD]
        parameters += [_create_parameter(name, spec) for name, spec in specs.items() if not spec.python_only]
        run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        return run_command

    return decorate_command


def _create_parameter(name: str, spec: OptionSpec) -> Parameter:
    help_text = f"{spec.help} May be repeated." if spec.multiple else spec.help
    option = Option(spec.flag or f"--{name.replace('_', '-')}", metavar=spec.metavar, help=help_text)
    value_type: Any = list[spec.text_type] if spec.multiple else spec.text_type  # type: ignore[name-defined]
    annotation = Annotated[value_type | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=spec.default, annotation=annotation)


def _parse_assignment(flag: str, text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not (key.strip() and separator and value.strip()):
        raise EmovoteError(f"{flag} takes NAME=VALUE; got '{text}'.")
    return key.strip(), value.strip()


def _parse_label_map(texts: Sequence[str]) -> dict[str, str]:
    pairs = [pair for text in texts for pair in (text.split(",") if text.count("=") > 1 else [text])]
    return dict(_parse_assignment("--map", pair) for pair in pairs)


def _parse_overrides(texts: Sequence[str]) -> dict[str, Any]:
    from emovote.recipes.loading import parse_value

    pairs = [_parse_assignment("--set", text) for text in texts]
    return {key: parse_value(value) for key, value in pairs}


def parse_sweep_values(text: str) -> tuple[str, list[Any]]:
    """Parse KEY=V1,V2. A comma inside brackets belongs to one value, as in layers=[2,4],[3,5]."""
    from emovote.recipes.loading import parse_value

    key, values = _parse_assignment("--vary", text)
    return key, [parse_value(value) for value in re.findall(r"\[[^\]]*\]|[^,\s][^,]*", values)]


# The options that are mappings in Python.
_VALUE_PARSERS: dict[str, Callable[[Sequence[str]], object]] = {
    "merge": _parse_label_map,
    "overrides": _parse_overrides,
}
