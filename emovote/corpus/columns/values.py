"""Parse cell values: the markers of missing values, and numbers in any locale's format."""

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from statistics import median

from emovote.core.errors import EmovoteError
from emovote.core.text import normalize_name, truncate_text
from emovote.corpus.records import RawRow

SPREADSHEET_ERROR = re.compile(r"#(n/a|na|name\?|(div/0|[a-z]+)!)", re.IGNORECASE)
# Blanks, placeholder punctuation, and the null values of pandas, R, SQL and hand-written tables.
_MARKER = re.compile(
    r"[-\u2010-\u2015\u2212?._/*]*|\\n|[<\[(]?(n[./]?a\.?|nan|null|none|unk|unknown|missing|undefined|unspecified"
    r"|unlabell?ed|unidentified|no[ _-]label|not[ _-](available|applicable|known|given|rated|specified))[>\])]?"
)
# Here case decides: NaT and NaN are null values, while Nat and Nan are first names.
_CASE_SENSITIVE = {"NaT": True, "Nan": False}
_NEGATIVE_CODE = re.compile(r"-9{2,}(\.0+)?")
_RATING_CODE = re.compile(r"-1|-?(9|9+[6-9]|77+|88+)")
_MIN_SCALE_STEP_COUNT = 4

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(?P<separator>[., '\u2019])\d{3}((?P=separator)\d{3})*((?!\1)[.,]\d+)?")
_MAX_NUMBER_LENGTH = 40
_MAX_SCALE_VALUE = 10
_MIN_THREE_DIGIT_VALUE = 100


@lru_cache(maxsize=4096)
def is_missing(cell: str) -> bool:
    """Return whether a cell is blank or marks a missing value, such as `N/A`, `?`, `-`, `NA` or `Unknown`."""
    text = normalize_name(cell)
    return _CASE_SENSITIVE.get(cell.strip(), bool(_MARKER.fullmatch(text) or SPREADSHEET_ERROR.fullmatch(text)))


def find_missing_markers(cells: Collection[str]) -> set[str]:
    """Return the missing-value markers of a label or id column, except those that are codes in that column."""
    markers = {cell for cell in cells if is_missing(cell) or _NEGATIVE_CODE.fullmatch(cell)}
    values = {cell.strip() for cell in cells if cell not in markers}
    return {marker for marker in markers if not _is_code(marker.strip(), values)}


def _is_code(marker: str, values: Collection[str]) -> bool:
    """Return whether `marker` is one of the column's codes: `NA` beside `PA`, or `-` beside `+`."""
    if set(marker) == {"-"}:
        return "+" in values
    if marker != "NA":
        return False
    has_short_code = any(len(value) == 2 and value == value.upper() and value.isascii() for value in values)
    is_numbered = all(re.search(r"\d", value) for value in values)
    return len(set(map(normalize_name, values))) == 1 or (has_short_code and not is_numbered)


def find_missing_codes(ratings: Collection[float]) -> set[float]:
    """Return the conventional codes for a missing rating, such as -99 or 999, that lie off the column's scale."""
    codes = {rating for rating in ratings if _RATING_CODE.fullmatch(f"{rating:g}")}
    scale = set(ratings) - codes
    if not scale:
        return set()
    minimum, maximum = min(scale), max(scale)

    def is_off_scale(code: float) -> bool:
        distance, width = max(minimum - code, code - maximum), maximum - minimum
        is_only_negative = code < 0 <= minimum and distance >= 2
        if abs(code) < 10:
            return len(scale) >= _MIN_SCALE_STEP_COUNT and (is_only_negative or (code != -1 and distance >= width))
        return is_only_negative or (len(scale) > 1 and distance > max(2 * width, abs(code) / 2))

    return set(filter(is_off_scale, codes))


def read_numbers(rows: Sequence[RawRow], column: str, hint: str) -> list[float]:
    """Return each row's number in `column`, with NaN for a missing value.

    The decimal mark and thousands separator are inferred from the whole column. `hint` ends the error message for
    a non-numeric cell.
    """
    cells = [row.cells.get(column, "") for row in rows]
    texts = {cell: normalize_name(cell).replace("\u2212", "-") for cell in dict.fromkeys(cells) if not is_missing(cell)}

    def build_error(cell: str, cause: str) -> EmovoteError:
        return EmovoteError(f"{rows[cells.index(cell)].location}: its {column} is '{truncate_text(cell)}', {cause}")

    ambiguous = {cell: text for cell, text in texts.items() if _AMBIGUOUS_NUMBER.fullmatch(text)}
    numbers, decimal_marks, separators = {}, set(), {}
    for cell, text in texts.items():
        if cell in ambiguous:
            continue
        if match := _GROUPED_NUMBER.fullmatch(text):
            separators[cell] = match["separator"]
            text = text.replace(match["separator"], "")
        if len(text) > _MAX_NUMBER_LENGTH or not _PLAIN_NUMBER.fullmatch(text):
            raise build_error(cell, f"which is not a number. {hint}")
        decimal_marks |= set(text) & set(".,")
        numbers[cell] = _parse_decimal(text)
    if len(separators) == 1 and not ambiguous:
        raise build_error(next(iter(separators)), "but no other cell has a thousands separator. Write it without one.")
    magnitudes = [abs(number) for number in numbers.values()]
    for mark in ",.":
        marked = {cell: text for cell, text in ambiguous.items() if mark in text}
        if not marked:
            continue
        as_decimals = [abs(_parse_decimal(text)) for text in marked.values()]
        is_decimal = _is_decimal_mark(mark, as_decimals, magnitudes, decimal_marks, set(separators.values()))
        if is_decimal is None:
            raise build_error(
                next(iter(marked)),
                f"which is ambiguous: '{mark}' may be a decimal mark or a thousands separator. "
                "Write the column without thousands separators, and with a decimal point.",
            )
        numbers |= {
            cell: _parse_decimal(text.replace(mark, "." if is_decimal else "")) for cell, text in marked.items()
        }
    return [numbers.get(cell, math.nan) for cell in cells]


def _parse_decimal(text: str) -> float:
    return float(text.replace(",", "."))


def _is_decimal_mark(
    mark: str,
    as_decimals: Sequence[float],
    magnitudes: Sequence[float],
    decimal_marks: set[str],
    separators: Collection[str],
) -> bool | None:
    """Return whether `mark` is a decimal mark in cells such as `1,452`, or None if that is ambiguous.

    `as_decimals` are those cells read as decimals. The other arguments describe the column's unambiguous cells.
    """
    if mark in separators:
        return None if mark in decimal_marks else False
    is_rating_scale = len(magnitudes) > 1 and max(*magnitudes, *as_decimals) <= _MAX_SCALE_VALUE
    if decimal_marks == {mark} or is_rating_scale:
        return True
    typical_magnitude = median(magnitudes or [0])
    is_too_small = typical_magnitude >= max(_MIN_THREE_DIGIT_VALUE, 10 * median(as_decimals))
    if is_too_small:
        return False if len(decimal_marks) == 1 else None
    return True if mark == "." else None
