"""Errors that the input causes. The command line prints them without a traceback."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Literal, cast

_MAX_VALUE_LENGTH = 120
_MAX_LIST_LENGTH = 500
_EXTRA_MODULES = {
    "torch": ("torch", "transformers"),
    "dask": ("distributed",),
    "serve": ("fastapi", "python_multipart", "uvicorn", "websockets"),
}


class EmovoteError(ValueError):
    """An invalid input or option. The message gives the cause and the remedy, and names parameters in backticks."""


RejectionKind = Literal[
    "missing",
    "unreadable",
    "silent",
    "too short",
    "over a limit",
    "no such channel",
    "no such track",
    "no speech",
    "no turns",
    "telephone band",
]


@dataclass(frozen=True)
class Rejection:
    """Why a recording has no prediction.

    Attributes
    ----------
    kind : str
        The category, for programs: one of `RejectionKind`.
    reason : str
        The details, for people.
    """

    kind: RejectionKind
    reason: str

    @property
    def is_model_error(self) -> bool:
        """Whether the model rejected a valid recording. A score counts that as an error of the model."""
        return self.kind in ("no speech", "telephone band")

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"


class AudioError(EmovoteError):
    """A recording that cannot be read. The pipeline converts it to a `Rejection`."""

    def __init__(self, kind: str, reason: str, source: str = "") -> None:
        super().__init__(kind, reason, source)
        self.kind, self.reason, self.source = kind, reason, source

    @property
    def refusal(self) -> Rejection:
        return Rejection(cast(RejectionKind, self.kind), self.reason)

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.source, self.kind, self.reason)))


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> EmovoteError:
    """Create the error for a `name` that is not in `valid_names`, with the closest match as a suggestion."""
    choices = sorted(valid_names)
    matches = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    choices_text = _truncate_text(", ".join(choices), _MAX_LIST_LENGTH) or "none"
    return EmovoteError(f"Unknown {category} '{_truncate_text(name, _MAX_VALUE_LENGTH)}'.{hint} Known: {choices_text}.")


def format_value(value: object) -> str:
    """Return the `repr` of a user's value for an error message, truncated so that the cause stays visible."""
    return _truncate_text(repr(value), _MAX_VALUE_LENGTH)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}... ({len(text):,} characters)"


def require_extra(extra: str, purpose: str) -> None:
    """Raise an error with the install command unless the optional dependencies of `extra` are installed."""
    if not all(find_spec(module) for module in _EXTRA_MODULES[extra]):
        raise EmovoteError(
            f"{purpose} needs the '{extra}' extra. In your copy of the emovote repository, run: "
            f'pip install ".[{extra}]"'
        )
