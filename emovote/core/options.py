"""Option declarations: fields of frozen dataclasses, from which the command line, the API and the server derive theirs.

A module that declares options imports neither numpy nor pydantic, because `emovote --help` imports it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

OptionGroup = TypeVar("OptionGroup")

_METADATA_KEY = "option"


@dataclass(frozen=True)
class OptionSpec:
    """How users see one option.

    Attributes
    ----------
    help : str
        The description. It names other options in backticks, as messages do.
    default : object
        The default that signatures show: None in place of an empty collection.
    metavar : str or None
        The placeholder of the value in `--help`.
    text_type : type
        What a value from the command line or a query string is converted to: str, int, float, bool or Path.
    flag : str or None
        The flag, if it is not the field's name with hyphens.
    multiple : bool
        Whether the flag may be repeated, which gives a list.
    python_only : bool
        Whether the option applies only to Python objects, such as arrays.
    """

    help: str
    default: Any = None
    metavar: str | None = None
    text_type: type = str
    flag: str | None = None
    multiple: bool = False
    python_only: bool = False


def declare_option(
    help: str, *, default: Any = None, default_factory: Callable[[], Any] | None = None, **spec: Any
) -> Any:
    """Return a dataclass field that declares an option. `spec` has the other attributes of `OptionSpec`."""
    metadata = {_METADATA_KEY: OptionSpec(help, None if default == () else default, **spec)}
    if default_factory:
        return field(default_factory=default_factory, metadata=metadata)
    return field(default=default, metadata=metadata)


def get_option_specs(group: Any, *names: str) -> dict[str, OptionSpec]:
    """Return the specifications of the fields `names` of the dataclass `group`, by default of all its fields."""
    specs = {option.name: option.metadata[_METADATA_KEY] for option in fields(group)}
    return {name: specs[name] for name in names or specs}


def select_options(group: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that are fields of `group` and are not None."""
    return {option.name: value for option in fields(group) if (value := arguments.get(option.name)) is not None}


def create_options(group: type[OptionGroup], arguments: Mapping[str, Any]) -> OptionGroup:
    """Create `group` from the `arguments` that are its fields. None selects a field's default."""
    return group(**select_options(group, arguments))
