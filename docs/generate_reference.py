"""MkDocs hook that replaces the `<!-- generated: NAME -->` markers with the command and API references."""

from html import escape
from importlib import import_module
from typing import Any

from typer.main import get_command

from emovote.cli.commands import app

PACKAGES = {
    "emovote.api": "Functions",
    "emovote.audio": "Audio",
    "emovote.features": "Feature extractors and transforms",
    "emovote.classifiers": "Classifiers and regressors",
    "emovote.fusion": "Fusion",
}


def format_parameter(parameter: Any) -> str:
    """Format one argument or option as a table row."""
    name = ", ".join(parameter.opts) if parameter.param_type_name == "option" else parameter.name.upper()
    if parameter.param_type_name == "option" and parameter.metavar:
        name += f" {parameter.metavar}"
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    has_default = parameter.show_default and default is not None and default is not False and default != ()
    description = escape(" ".join((parameter.help or "").split()), quote=False).replace("|", "&#124;")
    return f"| `{name}` | {description.replace('*', '&#42;')} | {f'`{default}`' if has_default else ''} |"


def generate_commands() -> str:
    """Return one section per command, with its help text and parameters."""
    lines = []
    for name, command in get_command(app).commands.items():
        lines += [f"### emovote {name}", "", escape(command.help, quote=False), ""]
        lines += ["| Parameter | Description | Default |", "|---|---|---|"]
        lines += [*(format_parameter(parameter) for parameter in command.params if not parameter.hidden), ""]
    return "\n".join(lines)


def format_directive(target: Any, heading: str) -> str:
    """Return the mkdocstrings directive for `target`, addressed by its defining module since exports are lazy."""
    options = f"heading: {heading}\n      toc_label: {target.__name__}"
    return f"::: {target.__module__}.{target.__name__}\n    options:\n      {options}\n"


def generate_api() -> str:
    """Return the directives for each package's exports, and for the classes that the API functions return."""
    from emovote.evaluation.run import Run
    from emovote.inference.model import Model
    from emovote.inference.prediction import Prediction

    lines = []
    for package_name, title in PACKAGES.items():
        package = import_module(package_name)
        exports = {name: getattr(package, name) for name in package.__all__}
        lines.append(f"## {title}\n")
        lines += [
            format_directive(value, f"{package_name}.{name}") for name, value in exports.items() if callable(value)
        ]
    lines += ["## Results\n", *(format_directive(result, result.__name__) for result in (Model, Prediction, Run))]
    return "\n".join(lines)


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Expand the markers in one page."""
    for name, generate in (("commands", generate_commands), ("api", generate_api)):
        if (marker := f"<!-- generated: {name} -->") in markdown:
            markdown = markdown.replace(marker, generate())
    return markdown
