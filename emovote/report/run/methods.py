"""A methods paragraph generated from a run's settings and results, as text and LaTeX, with its BibTeX references."""

import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from emovote.core.runtime.versions import get_environment_versions
from emovote.core.text import format_count
from emovote.evaluation.run import Run
from emovote.recipes.recipe import FusionConfig, Recipe, Recognizer, Step
from emovote.report.escaping import escape_control_characters, escape_latex, write_latex
from emovote.report.run.definitions import describe_fusion, join_with_and


@dataclass(frozen=True)
class Citation:
    """A key of `references.toml`. It is not a string, so user-supplied text cannot be mistaken for a citation."""

    key: str


Prose = Sequence[str | Citation]
BibtexFields = dict[str, str]

METHODS_FILES: tuple[str, ...] = ("methods.txt", "methods.tex", "references.bib")

# Citation keys by the name of a corpus, a built-in recipe, a component or a fusion rule.
_CORPUS_CITATIONS = {"EMO-DB": "burkhardt2005", "RAVDESS": "livingstone2018", "CREMA-D": "cao2014"}
_RECIPE_CITATIONS = {"paper-ann": "xu2009", "paper-dscnn": "simic", "paper-vggish": "simic"}
_COMPONENT_CITATIONS = {
    "supervector": "campbell2006",
    "pnn": "specht1990",
    "elman": "elman1990",
    "dscnn": "mustaqeem2020",
    "vggish": "hershey2017",
}
_RULE_CITATIONS = {"sign": "xu2009", "greedy": "caruana2004"} | dict.fromkeys(("sum", "product", "max"), "kittler1998")
# Placeholders are the component's options. A plugin's component is described by its name.
_COMPONENT_DESCRIPTIONS = {
    "prosody": "85 statistics of pitch, intensity, formants, duration and voice quality",
    "contours": "statistics of spectral, cepstral and periodicity contours",
    "mfcc": "MFCC frames",
    "encoder": "embeddings of the frozen encoder {model}",
    "spectrogram": "spectrograms",
    "supervector": "converted to GMM supervectors of {mixtures} mixtures",
    "part": "restricted to column slice {number} of {of}",
    "zscore": "standardized",
    "pca": "reduced by PCA with a variance threshold of {threshold:g}",
    "robust": "attenuated along nuisance directions estimated from perturbed training audio",
    "bp": "a back-propagation network",
    "discriminant": "a linear discriminant",
    "elman": "an Elman network",
    "pnn": "a probabilistic neural network",
    "rbf": "a radial basis function network",
    "ridge": "kernel ridge regression",
    "svm": "a support vector machine",
    "dscnn": "a deep stride CNN",
    "vggish": "a VGGish network",
}
_ENTRY_TYPES = {"journal": "article", "booktitle": "inproceedings"}
_TARGET_DESCRIPTIONS = {"classes": "in the classes {}", "numbers": "rated for {}"}
_METRIC_DESCRIPTIONS: dict[str, Prose] = {
    "classes": ["We report the unweighted average recall (UAR), accuracy and macro-F1"],
    "numbers": [
        "Each classifier was replaced by its regressor. On the inner folds, its predictions were rescaled to the "
        "ratings' variance, and corrected by a smooth function of all its predictions if a target had enough ratings. "
        "We report the concordance correlation coefficient",
        Citation("lin1989"),
        ", Pearson's r and the mean absolute error",
    ],
}


def compose_methods(run: Run, recipe: Recipe, comparison_count: int) -> Prose:
    """Compose the paragraph. `comparison_count` is the number of paired tests that the report shows."""
    parts = [
        _describe_software(run, recipe),
        _describe_data(run),
        _describe_preprocessing(recipe),
        _describe_recognizers(recipe),
        _describe_window_voting(run, recipe),
        _describe_fusions(run, recipe),
        _describe_protocol(run, recipe),
        _describe_metrics(run, comparison_count),
        _describe_limitations(run),
    ]
    return _deduplicate_citations(_join_prose([part for part in parts if part], " "))


def write_methods(prose: Prose, directory: Path) -> None:
    text, latex, references = (directory / name for name in METHODS_FILES)
    text.write_text("\n".join([format_plain_text(prose), "", *format_references(prose), ""]), "utf-8")
    write_latex(latex, [format_latex(prose)])
    references.write_text(format_bibtex(prose), "utf-8")


def _describe_software(run: Run, recipe: Recipe) -> Prose:
    """Name the versions of those libraries that `recipe` depends on."""
    steps = [step for recognizer in recipe.recognizers.values() for step in (*recognizer.chain, recognizer.classifier)]
    dependencies = {
        "python",
        "numpy",
        "scipy",
        "scikit-learn",
        "onnxruntime",
        *(step.traits.requires for step in steps),
    }
    if any(step.name == "prosody" for step in steps):
        dependencies.add("praat-parselmouth")
    versions = run.versions or get_environment_versions()
    libraries = ", ".join(f"{library} {version}" for library, version in versions.items() if library in dependencies)
    software = f"emovote {versions['emovote']} ({libraries})"
    return [
        f"We used {software} with the recipe “{recipe.name}”",
        *_find_citations(_RECIPE_CITATIONS, recipe.name),
        ".",
    ]


def _describe_data(run: Run) -> Prose:
    speakers = {utterance.speaker for utterance in run.utterances}
    speaker_clause = "" if "" in speakers else f" of {format_count(len(speakers), 'speaker')}"
    names = [name for name, count in run.task.count_targets(run.all_y_true).items() if count]
    sources: list[Prose] = [[name, *_find_citations(_CORPUS_CITATIONS, name)] for name in run.known_corpora]
    origin: Prose = [", from ", *_join_prose(sources, " and ")] if sources else []
    size = f"{format_count(len(run.utterances), 'utterance')}{speaker_clause}"
    return [
        f"The data ({run.corpus}) were {size}, {_TARGET_DESCRIPTIONS[run.task.kind].format(join_with_and(names))}",
        *origin,
        ".",
    ]


def _describe_preprocessing(recipe: Recipe) -> Prose:
    prose: list[str | Citation] = ["Audio was analysed in mono at 16 kHz"]
    if recipe.segmentation.speech_only:
        prose += [", and speech was detected with Silero VAD", Citation("silero2024")]
    if recipe.augment:
        prose.append(f"; the training data were augmented ({', '.join(recipe.augment)})")
    return [*prose, "."]


def _describe_recognizers(recipe: Recipe) -> Prose:
    """Write one sentence per feature set."""
    by_features: dict[str, dict[str, Recognizer]] = {}
    for name, recognizer in recipe.recognizers.items():
        by_features.setdefault(recognizer.features, {})[name] = recognizer
    sentences: list[Prose] = []
    for features, recognizers in by_features.items():
        chain = _join_prose(map(_describe_step, next(iter(recognizers.values())).chain), ", ")
        classifiers = _join_prose(
            (_describe_recognizer(name, recognizer) for name, recognizer in recognizers.items()), "; "
        )
        sentences.append(
            [f"The feature set “{features}” consisted of ", *chain, ". It was the input of ", *classifiers, "."]
        )
    return _join_prose(sentences, " ")


def _describe_recognizer(name: str, recognizer: Recognizer) -> Prose:
    prose = [f"{name}, ", *_describe_step(recognizer.classifier)]
    if recognizer.keep_features:
        prose.append(f" on {recognizer.keep_features} features, chosen in every fit by forward selection")
    return prose


def _describe_step(step: Step) -> Prose:
    description = (
        _COMPONENT_DESCRIPTIONS[step.name].format_map(step.options)
        if step.name in _COMPONENT_DESCRIPTIONS
        else step.name
    )
    prose: list[str | Citation] = [description, *_find_citations(_COMPONENT_CITATIONS, step.name)]
    if step.name == "prosody":
        prose += [", measured with Praat", Citation("boersma1993"), " through Parselmouth", Citation("jadoul2018")]
    if step.name == "encoder" and "whisper" in step.options["model"].lower():
        prose.append(Citation("radford2022"))
    return prose


def _describe_window_voting(run: Run, recipe: Recipe) -> Prose:
    sentences: list[Prose] = []
    for name in run.metrics["segment_voting"]:
        voting = recipe.recognizers[name].classifier.options.get("voting") if name in recipe.recognizers else None
        if voting:
            sentences.append(
                [f"The segment predictions of {name} were combined by {voting} voting", Citation("simic"), "."]
            )
    return _join_prose(sentences, " ")


def _describe_fusions(run: Run, recipe: Recipe) -> Prose:
    if len(run.recognizers) == 1:
        return []
    (_, decision), *others = recipe.fusions.items()
    sentences: list[Prose] = [["The decision was made by ", *_describe_cited_fusion(run, decision), "."]]
    sentences += [[f"The fusion “{name}” was ", *_describe_cited_fusion(run, plan), "."] for name, plan in others]
    return _join_prose(sentences, " ")


def _describe_cited_fusion(run: Run, plan: FusionConfig) -> Prose:
    return [describe_fusion(run.task, plan), *_find_citations(_RULE_CITATIONS, run.task.resolve_rule(plan.rule))]


def _describe_protocol(run: Run, recipe: Recipe) -> Prose:
    protocol = run.split["words"].replace("SEEN", "seen")
    if not len(run.folds[0].train):
        return [f"Nothing was trained; we scored {protocol}."]
    seeds = [str(repeat.seed) for repeat in run.repeats]
    seeding = (
        f"It was repeated with the seeds {join_with_and(seeds)}." if len(seeds) > 1 else f"The seed was {run.seed}."
    )
    fitting = (
        f"All fitting, ranking and weighting used only the training set, with up to {recipe.inner_folds} inner folds."
    )
    return [f"The protocol was: {protocol}. {seeding} {fitting}"]


def _describe_metrics(run: Run, comparison_count: int) -> Prose:
    prose = [
        *_METRIC_DESCRIPTIONS[run.task.kind],
        f" over all test utterances, with 95% jackknife intervals over {run.resampling_unit}.",
    ]
    if comparison_count:
        correction = f", with Bonferroni's correction for {comparison_count} pairs" if comparison_count > 1 else ""
        prose.append(f" Systems were compared by a paired permutation test over {run.resampling_unit}{correction}.")
    return prose


def _describe_limitations(run: Run) -> Prose:
    sentences = [f"A confound was found: {confound['summary']}." for confound in run.confounds]
    if run.left_out:
        sentences.append(f"We excluded {format_count(len(run.left_out), 'unusable file')}.")
    if run.refusals:
        sentences.append(
            f"The system rejected {format_count(len(run.refusals), 'test utterance')}, which count as errors."
        )
    return [" ".join(sentences)] if sentences else []


def _find_citations(keys: dict[str, str], name: str) -> list[Citation]:
    return [Citation(keys[name])] if name in keys else []


def _deduplicate_citations(prose: Prose) -> Prose:
    return [part for index, part in enumerate(prose) if isinstance(part, str) or part not in prose[:index]]


def _join_prose(pieces: Iterable[Prose], separator: str) -> Prose:
    prose: list[str | Citation] = []
    for piece in pieces:
        prose += [separator, *piece] if prose else piece
    return prose


def format_plain_text(prose: Prose) -> str:
    pieces = [
        f" ({_format_author_year(part.key)})" if isinstance(part, Citation) else escape_control_characters(part)
        for part in prose
    ]
    return "".join(pieces)


def format_latex(prose: Prose) -> str:
    return "".join(rf"~\cite{{{part.key}}}" if isinstance(part, Citation) else escape_latex(part) for part in prose)


def format_references(prose: Prose) -> list[str]:
    return [_format_reference(entry) for entry in _collect_references(prose).values()]


def format_bibtex(prose: Prose) -> str:
    return "\n".join(_format_bibtex_entry(key, entry) for key, entry in _collect_references(prose).items())


@cache
def load_bibliography() -> dict[str, BibtexFields]:
    return tomllib.loads((files("emovote.report") / "templates" / "references.toml").read_text("utf-8"))


def _collect_references(prose: Prose) -> dict[str, BibtexFields]:
    return {key: load_bibliography()[key] for key in sorted({part.key for part in prose if isinstance(part, Citation)})}


def _split_authors(entry: BibtexFields) -> list[str]:
    return [author.strip("{}") for author in entry["author"].split(" and ")]


def _format_author_year(key: str) -> str:
    entry = load_bibliography()[key]
    surnames = [author.partition(",")[0] for author in _split_authors(entry)]
    names = " and ".join(surnames) if len(surnames) <= 2 else f"{surnames[0]} et al."
    return f"{names} {entry.get('year', '')}".strip()


def _format_reference(entry: BibtexFields) -> str:
    publication = [
        entry[field] for field in ("journal", "booktitle", "howpublished", "volume", "pages", "year") if field in entry
    ]
    parts = ["; ".join(_split_authors(entry)), entry["title"], ", ".join(publication).replace("--", "-")]
    return " ".join(f"{part.removesuffix('.')}." for part in parts if part)


def _format_bibtex_entry(key: str, entry: BibtexFields) -> str:
    entry_type = next((name for field, name in _ENTRY_TYPES.items() if field in entry), "misc")
    fields = entry | {"title": f"{{{entry['title']}}}"}  # the braces stop bibliography styles from lowercasing it
    lines = [f"  {field} = {{{value}}},\n" for field, value in fields.items()]
    return f"@{entry_type}{{{key},\n{''.join(lines)}}}\n"
