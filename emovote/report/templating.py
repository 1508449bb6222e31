"""The Jinja environment of the HTML pages, which escapes all user-supplied text."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from emovote.report.escaping import escape_control_characters


def create_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("emovote.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=_finalize_output,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _finalize_output(value: Any) -> Any:
    return escape_control_characters(value) if isinstance(value, str) and not isinstance(value, Markup) else value
