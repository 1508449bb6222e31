"""Normalize speaker ids, and detect the values that mean an unknown speaker."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from emovote.core.text import normalize_name
from emovote.corpus.columns.values import find_missing_markers
from emovote.corpus.labels import unify_case

# The group of the utterances without a speaker, in a corpus whose other utterances have one.
UNKNOWN_GROUP = "(unknown)"

_UNKNOWN_SPEAKER = re.compile(r"-\d+(\.0+)?|anonymous|unknown[ _-]?speaker|(speaker|spk)[ _-]?(unknown|unk)")
# A separator between two digits is significant: 1_11 is not 11_1.
_OPTIONAL_SEPARATOR = re.compile(r"(?<=[^\d _-])[ _-]+|[ _-]+(?=[^\d _-])")
_NUMBERED_ID = re.compile(r"(\D*)(\d+)(\D*)")
_MAX_PADDED_WIDTH = 8


def get_speaker_key(name: str) -> str:
    """Return the form in which ids are compared: `03`, `3` and `3.0` share one key, as do `Spk 03` and `spk_3`."""
    text = _OPTIONAL_SEPARATOR.sub("", re.sub(r"^(\d+)[.,]0+$", r"\1", normalize_name(name)))
    match = _NUMBERED_ID.fullmatch(text)
    return f"{match[1]}{match[2].lstrip('0') or '0'}{match[3]}" if match else text


def list_spellings(name: str) -> list[str]:
    """Return the spellings whose digests a saved model may have stored for this speaker."""
    spellings = [name, get_speaker_key(name)]
    for match in filter(None, map(_NUMBERED_ID.fullmatch, tuple(spellings))):
        digits = match[2].lstrip("0")
        spellings += [f"{match[1]}{digits.zfill(width)}{match[3]}" for width in range(1, _MAX_PADDED_WIDTH + 1)]
    return spellings


def unify_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to the longest spelling of its id, which keeps the leading zeros that spreadsheets drop."""
    spellings_by_key = defaultdict(list)
    for name in sorted(set(names), key=lambda name: (len(name), name), reverse=True):
        spellings_by_key[get_speaker_key(name)].append(name)
    return {name: spellings[0] for spellings in spellings_by_key.values() for name in spellings}


def read_speakers(cells: Sequence[str]) -> list[str]:
    """Return each cell's speaker id in one spelling per speaker, or "" for a missing value."""
    distinct_cells = set(cells)
    markers = find_missing_markers(distinct_cells)
    markers |= {cell for cell in distinct_cells if _UNKNOWN_SPEAKER.fullmatch(normalize_name(cell))}
    names = unify_case("" if cell in markers else cell for cell in cells)
    spellings = unify_spellings(names)
    return [spellings[name] for name in names]
