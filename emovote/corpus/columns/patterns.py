"""Derive columns from file names, with a pattern such as `{speaker}_{label}_*`."""

import re
from dataclasses import replace

from emovote.core.errors import EmovoteError
from emovote.corpus.files import get_relative_name, split_audio_suffix
from emovote.corpus.records import DataIssue, RawCorpus


def add_pattern_fields(raw_corpus: RawCorpus, pattern: str) -> RawCorpus:
    """Add the fields of `pattern` to each row's cells, and exclude the rows that do not match.

    The pattern is matched against the end of the path relative to the corpus root.
    """
    regex, depth = _compile_pattern(pattern), pattern.replace("\\", "/").count("/") + 1
    rows, mismatches = [], []
    for row in raw_corpus.rows:
        name = "/".join(get_relative_name(row.file, raw_corpus.root).split("/")[-depth:])
        match = regex.fullmatch(split_audio_suffix(name)[0]) or regex.fullmatch(name)
        if match:
            rows.append(row._replace(cells=row.cells | match.groupdict()))
        else:
            mismatches.append(DataIssue(row.file, "misnamed", f"its name does not match the pattern {pattern}"))
    if mismatches and not rows:
        example = get_relative_name(mismatches[0].file, raw_corpus.root)
        raise EmovoteError(f"{raw_corpus.root}: no file fits the pattern {pattern}; an example name is '{example}'.")
    form = " and ".join(filter(None, (raw_corpus.description, f"the pattern {pattern}")))
    return replace(raw_corpus, description=form, rows=rows, excluded=[*raw_corpus.excluded, *mismatches])


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern: `{name}` is a field, `{name:2}` a field of 2 characters, and `*` and `?` are wildcards."""
    fragments = []
    for token in re.findall(r"\{[^{}]*\}|\*+|.", pattern.replace("\\", "/")):
        field = re.fullmatch(r"\{\s*([A-Za-z_]\w*)\s*(?::(\d{1,3}))?\}", token)
        if field:
            length = f"{{{field[2]}}}" if field[2] else "+?"
            fragments.append(f"(?P<{field[1].lower()}>[^/]{length})")
        elif token[0] in "{}":
            raise EmovoteError(f"`pattern` {pattern}: '{token}' is not a field such as {{label}} or {{speaker:2}}.")
        else:
            fragments.append({"*": "[^/]*", "?": "[^/]"}.get(token[0], re.escape(token)))
    try:
        return re.compile("".join(fragments), re.IGNORECASE)
    except re.error:
        raise EmovoteError(f"`pattern` {pattern}: a field is named twice.") from None
