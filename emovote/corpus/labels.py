"""Normalize labels, detect multi-label cells, and select or merge classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.text import format_list, normalize_name, normalize_whitespace
from emovote.corpus.columns.values import SPREADSHEET_ERROR, find_missing_markers
from emovote.corpus.records import Corpus, CorpusOptions

# Inflections and abbreviations of one word. Joy and happiness are different words, so only `merge` joins them.
_SPELLINGS = (
    "anger angry ang",
    "boredom bored",
    "calm calmness",
    "contempt contemptuous",
    "disgust disgusted dis",
    "fear fearful afraid fea",
    "happiness happy hap",
    "neutral neutrality neu",
    "sadness sad",
    "surprise surprised sur",
    "joy joyful joyous",
    "excitement excited exc",
    "frustration frustrated fru",
    "anxiety anxious",
    "amusement amused",
    "sleepiness sleepy",
    "disappointment disappointed",
)
_EMOTION_BY_SPELLING = {spelling: forms.split()[0] for forms in _SPELLINGS for spelling in forms.split()}
_NUMBER = re.compile(r"[-+]?(\d{1,20}([.,]\d{0,20})?|\.\d{1,20})")
_MAX_SCALE_STEP_COUNT = 9
_LIST_LITERAL = re.compile(r"\[(.*)\]")
_LABEL_SEPARATOR = re.compile(r"[;,|/+&]| and | or ")
_WORD_SEPARATOR = re.compile(r"[ _-]")


def get_canonical_emotion(label: str) -> str | None:
    """Return the canonical name of the emotion that `label` spells, or None: `Angry` gives `anger`."""
    return _EMOTION_BY_SPELLING.get(normalize_name(label))


def match_class(label: str, classes: Sequence[str]) -> str | None:
    """Return the entry of `classes` that `label` spells, or None. An exact match has priority."""
    for normalize in (str, normalize_name, _get_class_key):
        for candidate in classes:
            if normalize(candidate) == normalize(label):
                return candidate
    return None


def _get_class_key(label: str) -> str:
    return get_canonical_emotion(label) or normalize_name(label)


def get_label_key(label: str) -> str:
    """Return the form in which labels are compared: `4`, `4.0` and `04` share a key, as do `Anger` and `anger`."""
    text = normalize_name(label)
    return f"{Decimal(text.replace(',', '.')).normalize() + 0:f}" if _NUMBER.fullmatch(text) else text


def unify_case(values: Iterable[str]) -> list[str]:
    """Unify values that differ in case or whitespace. They become lower case only if their spellings differ."""
    raw_values = list(values)
    normalized = _map_spellings(set(raw_values), normalize_name, _strip_zero_decimals)
    return [normalized[value] for value in raw_values]


def read_labels(cells: Iterable[str]) -> list[str]:
    """Normalize label cells as `unify_case` does, and also unify equal numbers and flatten list literals."""
    raw_values = list(cells)
    normalized = _map_spellings(set(raw_values), get_label_key, _normalize_label)
    return [normalized[cell] for cell in raw_values]


def find_missing_labels(cells: Collection[str], requested_labels: Collection[str]) -> set[str]:
    """Return the cells of a label column that mark a missing label. Those in `requested_labels` are classes."""
    markers, requested_keys = find_missing_markers(cells), set(map(get_label_key, requested_labels))
    classes = {cell for cell in cells if cell not in markers}
    return {
        marker
        for marker in markers
        if get_label_key(marker) not in requested_keys and not _is_none_class(marker, classes)
    }


def _is_none_class(marker: str, classes: Collection[str]) -> bool:
    """`none` is a class if no other class is neutral and one has the same case: Python's `None` beside `sad` is not."""
    if normalize_name(marker) != "none" or any(get_canonical_emotion(label) == "neutral" for label in classes):
        return False
    return any(
        (label.islower(), label.isupper()) == (marker.islower(), marker.isupper())
        for label in classes
        if label.lower() != label.upper()
    )


def _map_spellings(values: set[str], key: Callable[[str], str], normalize: Callable[[str], str]) -> dict[str, str]:
    cleaned = {
        value: "" if SPREADSHEET_ERROR.fullmatch(value) else normalize(normalize_whitespace(value)) for value in values
    }
    forms = defaultdict(set)
    for form in cleaned.values():
        forms[key(form)].add(form)
    canonical_by_form: dict[str, str] = {}
    for variants in forms.values():
        shortest = min(variants, key=lambda form: (len(form), form))
        canonical_by_form |= dict.fromkeys(variants, shortest if len(variants) == 1 else shortest.lower())
    return {value: canonical_by_form[form] for value, form in cleaned.items()}


def _strip_zero_decimals(text: str) -> str:
    """Convert `3.0` to `3`: pandas writes an integer column as floats if it has a missing value."""
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", text) else text


def _normalize_label(text: str) -> str:
    """Normalize a number, and convert a Python or JSON list literal to semicolon-separated labels."""
    match = _LIST_LITERAL.fullmatch(text)
    if match:
        return ";".join(dict.fromkeys(token.strip(" '\"") for token in re.split(r",|' '", match[1])))
    if _NUMBER.fullmatch(text):
        return get_label_key(text) if "." in text or "," in text else text
    tokens = {token.strip() for token in text.split(";")} - {""}
    return tokens.pop() if len(tokens) == 1 else text


def find_multilabels(labels: Collection[str]) -> set[str]:
    """Return the labels that are lists, or compounds of labels that also occur alone, such as `anger/fear`."""
    label_keys = set(map(get_label_key, labels))
    multilabels = set()
    for label in labels:
        tokens, words = _split_label(label, _LABEL_SEPARATOR), _split_label(label, _WORD_SEPARATOR)
        is_list = len(tokens) > 1 and (";" in label or "|" in label or not label_keys.isdisjoint(tokens))
        if is_list or (len(words) > 1 and label_keys.issuperset(words) and not re.search(r"\d", label)):
            multilabels.add(label)
    return multilabels


def _split_label(label: str, separator: re.Pattern[str]) -> list[str]:
    if _NUMBER.fullmatch(label) or normalize_name(label) == "n/a":
        return [label]
    return [get_label_key(token) for token in separator.split(label) if token.strip()]


def is_rating_scale(classes: Collection[str]) -> bool:
    """Return whether `classes` are many numbers, some fractional. Integers alone may be class codes."""
    are_numbers = all(_NUMBER.fullmatch(label) for label in classes)
    return (
        len(classes) > _MAX_SCALE_STEP_COUNT and are_numbers and any("." in get_label_key(label) for label in classes)
    )


def build_label_notes(classes: Sequence[str]) -> list[str]:
    """Return warnings about classes that are numeric, compound, or two spellings of one emotion."""
    notes = []
    if len(classes) > 2 and all(_NUMBER.fullmatch(label) for label in classes):
        numbers = sorted(classes, key=lambda label: float(get_label_key(label)))
        notes.append(
            f"The labels are numbers ({format_list(numbers, 8)}) and look like ratings or codes. "
            "Each is a separate class, so all errors count equally. To predict ratings by regression, set `target`."
        )
    compounds = [label for label in classes if len(_split_label(label, _LABEL_SEPARATOR)) > 1]
    if compounds:
        notes.append(f"Each of these is read as one class, but may be several labels: {format_list(compounds, 4)}.")
    for forms in _group_by_emotion(classes).values():
        if len(forms) > 1:
            merge = {forms[1]: forms[0]}
            notes.append(f"'{forms[0]}' and '{forms[1]}' are two classes. `merge={merge}` makes them one.")
    return notes


def _group_by_emotion(labels: Iterable[str]) -> dict[str, list[str]]:
    forms = defaultdict(list)
    for label in dict.fromkeys(labels):
        emotion = get_canonical_emotion(label)
        if emotion:
            forms[emotion].append(label)
    return forms


def merge_labels(labels: Sequence[str], merge: Mapping[str, str]) -> dict[str, str]:
    """Map each of `labels` to its normalized label after `merge`."""
    _validate_label_names(merge, labels)
    renamed = {get_label_key(old): new for old, new in merge.items()}
    return dict(zip(labels, read_labels(renamed.get(get_label_key(label), label) for label in labels), strict=True))


def match_spellings(label_sets: Sequence[Collection[str]]) -> dict[str, str]:
    """Map the spellings of an emotion in which `label_sets` differ to the canonical one, or else to the first."""
    matched: dict[str, str] = {}
    for emotion, forms in _group_by_emotion(label for labels in label_sets for label in sorted(labels)).items():
        spelling_sets = {frozenset(forms).intersection(labels) for labels in label_sets} - {frozenset()}
        if len(spelling_sets) > 1:
            canonical = next((form for form in forms if normalize_name(form) == emotion), forms[0])
            matched |= {form: canonical for form in forms if form != canonical}
    return matched


def select_labels(labels: Collection[str], matched: Mapping[str, str], options: CorpusOptions) -> set[str]:
    """Return the labels that `options.classes` and `options.drop` select. Those may use any spelling in `matched`."""
    _validate_label_names([*options.classes, *options.drop], [*labels, *matched])
    by_key = {get_label_key(label): matched.get(label, label) for label in (*labels, *matched)}
    selected = {by_key[get_label_key(name)] for name in options.classes} or set(labels)
    return selected - {by_key[get_label_key(name)] for name in options.drop}


def _validate_label_names(names: Iterable[str], labels: Collection[str]) -> None:
    keys = set(map(get_label_key, labels))
    for name in names:
        if get_label_key(name) not in keys:
            if len(keys) > 30:
                raise EmovoteError(f"Unknown label '{name}'. Known: {format_list(sorted(set(labels)))}.")
            raise make_unknown_name_error("label", name, set(labels))


def format_label_counts(labels: Iterable[str]) -> str:
    return format_list(f"{label} ({count})" for label, count in Counter(labels).most_common())


def filter_shared_classes(corpora: Sequence[Corpus]) -> list[Corpus]:
    """Restrict each corpus to the classes that at least one other corpus has."""
    shared = []
    for corpus in corpora:
        others = [other for other in corpora if other is not corpus]
        classes = {label for other in others for label in other.classes}
        if len(classes.intersection(corpus.classes)) < 2:
            raise EmovoteError(
                f"{_describe_classes(corpus)} and {', '.join(map(_describe_classes, others))} "
                "share fewer than two classes. Match their spellings with `merge`."
            )
        shared.append(_restrict_classes(corpus, classes, others[0].name if len(others) == 1 else "every other corpus"))
    return shared


def _restrict_classes(corpus: Corpus, classes: Collection[str], reference_name: str) -> Corpus:
    """Restrict `corpus` to `classes`, with a note that names the classes that `reference_name` lacks."""
    dropped = Counter(utterance.label for utterance in corpus.utterances if utterance.label not in classes)
    if not dropped:
        return corpus
    counts = ", ".join(f"{label} ({count})" for label, count in sorted(dropped.items()))
    note = f"These classes of {corpus.name} were dropped, as {reference_name} lacks them: {counts}."
    retained = [utterance for utterance in corpus.utterances if utterance.label in classes]
    return replace(corpus, utterances=retained, notes=[*corpus.notes, note])


def filter_model_classes(corpus: Corpus, classes: Sequence[str], model_name: str) -> Corpus:
    """Restrict `corpus` to a model's `classes`, and relabel it in the model's spelling."""
    matched = {label: match_class(label, classes) or label for label in corpus.classes}
    renamed = [replace(utterance, label=matched[utterance.label]) for utterance in corpus.utterances]
    changes = [f"{old} as {new}" for old, new in matched.items() if normalize_name(old) != normalize_name(new)]
    if changes:
        note = f"To match the model's spelling, {corpus.name} is read with {', '.join(changes)}."
        corpus = replace(corpus, notes=[*corpus.notes, note])
    restricted = _restrict_classes(replace(corpus, utterances=renamed), classes, f"the model {model_name}")
    if not restricted.utterances:
        raise EmovoteError(
            f"{_describe_classes(corpus)} has none of the classes of {model_name} ({', '.join(classes)}). "
            "Match their spellings with `merge`."
        )
    return restricted


def _describe_classes(corpus: Corpus) -> str:
    return f"{corpus.name} ({', '.join(corpus.classes)})"
