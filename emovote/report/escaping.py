"""Escaping of user-supplied text for CSV, SVG, PDF and LaTeX, so that it is never interpreted as code or markup."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

_FORMULA_START = re.compile(r"\s*[-+=@\t\r]")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?|inf)", re.ASCII)
_LINE_BREAK_OR_TAB = re.compile(r"[\t\n\r\x85\u2028\u2029]")
# Control characters, surrogates (which encode a file name's undecodable bytes), and XML's two noncharacters.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}"}
    | {'"': "''", "±": r"$\pm$", "`": r"\textasciigrave{}"}
)
# pdfLaTeX fails on any other character, unless the document loads a package for it.
_LATEX_LETTERS = r"\x20-\x7e°±·À-ÏÑ-Ýß-ïñ-ýÿ-ăĆ-ďĒ-ėĚ-ĥĨ-ĭİ-ķĹ-ľŁ-ňŌ-ťŨ-űŴ-ž\u2013\u2014\u2018\u2019\u201c\u201d…"
_UNSUPPORTED_IN_LATEX = re.compile(f"[^{_LATEX_LETTERS}]+")
# All but Latin, Greek, Cyrillic and common punctuation: the figures' font lacks the glyphs, or they need shaping.
_UNSUPPORTED_IN_PDF = re.compile(r"[^\x20-\u024f\u0386-\u03ce\u0400-\u04ff\u1e00-\u1ef9\u2010-\u2026]+")
_ROMANIZED_MACRO = r"""% To keep the original letters, load a font for them and \newcommand{\romanized}[2]{#1}.
\providecommand{\romanized}[2]{#2}%
"""


def escape_spreadsheet_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula. Leave numbers such as -8.5e-05."""
    is_formula = isinstance(value, str) and _FORMULA_START.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def escape_control_characters(text: str) -> str:
    """Return one line that is valid in XML. Control characters become escape sequences, so labels stay distinct."""
    line = _LINE_BREAK_OR_TAB.sub(" ", text)
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), line)


def escape_latex(text: str) -> str:
    """Escape LaTeX's special characters. Wrap unsupported scripts in the macro that `write_latex` defines."""
    escaped = escape_control_characters(text).translate(_LATEX_ESCAPES)
    return _UNSUPPORTED_IN_LATEX.sub(_wrap_in_romanized_macro, escaped)


def _wrap_in_romanized_macro(match: re.Match[str]) -> str:
    return rf"\romanized{{{match[0]}}}{{{_romanize_match(match).translate(_LATEX_ESCAPES)}}}"


def romanize_for_pdf(text: str) -> str:
    """Romanize the characters that a PDF figure cannot show."""
    return _UNSUPPORTED_IN_PDF.sub(_romanize_match, escape_control_characters(text))


def _romanize_match(match: re.Match[str]) -> str:
    from anyascii import anyascii

    return anyascii(match[0])


def write_latex(path: Path, lines: Iterable[str]) -> None:
    r"""Write a LaTeX fragment that a document can `\\input` without any package."""
    body = "".join(f"{line}\n" for line in lines)
    path.write_text(_ROMANIZED_MACRO + body if r"\romanized{" in body else body, "utf-8")


def format_csv_row(row: Iterable[Any]) -> str:
    """Format one CSV row, ending in a line feed."""
    line = io.StringIO()
    # Some Python versions quote only the line breaks in `lineterminator`, so it contains both.
    csv.writer(line, lineterminator="\r\n").writerow(map(escape_spreadsheet_formula, row))
    return line.getvalue().removesuffix("\r\n") + "\n"


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(map(format_csv_row, rows))
