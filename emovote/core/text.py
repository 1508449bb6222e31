"""Decoding and normalization of users' text, and formatting of values for messages."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from emovote.core.errors import EmovoteError

MAX_TEXT_BYTES = 500 * 2**20
# These encodings use only ASCII bytes, so a name such as a+ABCDEFGH-b.wav can be misdetected as one of them.
_EXCLUDED_ENCODINGS = ("utf-7", "hz")


def read_text(path: Path, *, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a file in UTF-8, UTF-16 or a Windows code page."""
    validate_file_size(path, limit)
    return decode_text(path.read_bytes(), path)


def decode_text(content: bytes, source: Path) -> str:
    import chardet

    # chardet takes CR line endings as evidence of Mac Roman, even against the evidence of the letters.
    sample = content.replace(b"\r", b"\n")
    detected = chardet.detect(sample, max_bytes=len(content) + 1, exclude_encodings=_EXCLUDED_ENCODINGS)
    try:
        return content.decode(detected["encoding"] or "ascii")
    except UnicodeError:
        raise EmovoteError(f"{source}: this is not text in a known encoding. Save it as UTF-8.") from None


def validate_file_size(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise EmovoteError(f"{path}: {size:,} bytes is over the limit of {limit / 2**20:g} MB ({limit:,} bytes).")


def normalize_whitespace(text: str) -> str:
    """Collapse whitespace, remove zero-width characters, and normalize to NFC."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())


def normalize_name(text: str) -> str:
    """Return the key by which names are compared: case-folded and NFKC-normalized."""
    return unicodedata.normalize("NFKC", normalize_whitespace(text)).casefold()


def format_list(names: Iterable[str], max_count: int = 12) -> str:
    """Join names with commas for a message, truncating both the list and each name."""
    names = list(names)
    joined = ", ".join(truncate_text(name) for name in names[:max_count]) or "none"
    return f"{joined} and {len(names) - max_count} more" if len(names) > max_count else joined


def truncate_text(text: str, max_length: int = 50) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text[: max_length + 1])
    return printable if len(printable) <= max_length else printable[: max_length - 3] + "..."


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
