"""Builds the Typer application from command functions."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from typer import Exit, Option, Typer, echo
from typer.core import TyperCommand

from emovote import __version__
from emovote.cli.terminal import format_flags, set_known_options
from emovote.core.errors import EmovoteError

_PATH_METAVAR = re.compile("FILE|DIR|PATH|MODEL|CORPUS|RUN|AUDIO")
# Together they have every declared option, which a message may name whichever command runs.
_COMMANDS_WITH_ALL_GROUPS = ("predict", "evaluate")


class _StrictCommand(TyperCommand):
    """Rejects a repeated option and an empty path. Typer would keep the last value, and read "" as "."."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        options: list[Any] = self.params
        set_known_options(options)
        for option in options:
            option.help = option.help and format_flags(option.help)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        commands = [*(ctx.find_root().command.commands[name] for name in _COMMANDS_WITH_ALL_GROUPS), self]
        set_known_options(parameter for command in commands for parameter in command.params)
        values, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                raise EmovoteError(f"{option.opts[0]} is given {count} times, but takes one value.")
        for parameter in self.params:
            if _PATH_METAVAR.search(parameter.metavar or ""):
                _validate_path_text(parameter, values.get(parameter.name))
        return super().parse_args(ctx, args)


def _validate_path_text(parameter: Any, value: object) -> None:
    texts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(text, str) and not text.strip() for text in texts):
        name = parameter.opts[0] if parameter.opts[0].startswith("-") else parameter.metavar
        raise EmovoteError(f"{name} must be a path, but is an empty string.")


def create_application(commands: Mapping[str, Callable[..., None]]) -> Typer:
    """Create the application. `commands` maps names to functions, in the order of `--help`."""
    app = Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(help="Speech emotion recognition with an ensemble of voting recognizers.")(_parse_global_options)
    for name, function in commands.items():
        app.command(name, cls=_StrictCommand)(function)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        echo(f"emovote {__version__}")
        raise Exit


def _parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass
