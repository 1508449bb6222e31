"""Corpus validation, feature export and the feature cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emovote.api.arguments import iter_corpus_files, read_corpora
from emovote.api.options import UNLABELLED_CORPUS_OPTIONS, ExperimentOptions, PathLike, add_option_docs
from emovote.core.options import get_option_specs, select_options
from emovote.core.storage.output_guard import OutputGuard
from emovote.core.storage.output_paths import reject_empty_paths
from emovote.corpus.records import CorpusOptions, CorpusSource
from emovote.pipeline.cache import Cache
from emovote.pipeline.resources import open_resources

if TYPE_CHECKING:
    import pandas

    from emovote.analysis.validation.corpus_check import CheckResult


@add_option_docs(get_option_specs(ExperimentOptions, "jobs") | UNLABELLED_CORPUS_OPTIONS)
def check(
    corpus: CorpusSource,
    *,
    jobs: int | None = None,
    label: str | Sequence[str] | None = None,
    rater: str | None = None,
    group: str | None = None,
    classes: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    merge: Mapping[str, str] | None = None,
    speaker: str | None = None,
    pattern: str | None = None,
    file_column: str | None = None,
    audio: PathLike | None = None,
    exclude: str | Sequence[str] | None = None,
    ignore_columns: str | Sequence[str] | None = None,
    table: str | Sequence[str] | None = None,
    tier: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    first_channel: int | None = None,
) -> "CheckResult":
    """Count a corpus's contents and find its data issues.

    Parameters
    ----------
    corpus : path or DataFrame
        A directory, a table, a corpus.toml or the name of a corpus to download. It needs no labels.

    Returns
    -------
    CheckResult
        The counts by class, speaker and format, the durations in seconds, and the `findings`.
    """
    reading_options = select_options(CorpusOptions, locals())
    from emovote.analysis.validation.corpus_check import check_corpus

    reject_empty_paths(corpus=corpus)
    with open_resources(jobs) as resources:
        (loaded_corpus,) = read_corpora([corpus], reading_options, resources.cache.download_directory, labelled=False)
        return check_corpus(loaded_corpus, resources)


@add_option_docs(get_option_specs(ExperimentOptions, "jobs", "device", "overwrite") | UNLABELLED_CORPUS_OPTIONS)
def features(
    corpus: CorpusSource,
    out: PathLike | None = None,
    *,
    kind: str = "prosody",
    options: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    label: str | Sequence[str] | None = None,
    rater: str | None = None,
    group: str | None = None,
    classes: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    merge: Mapping[str, str] | None = None,
    speaker: str | None = None,
    pattern: str | None = None,
    file_column: str | None = None,
    audio: PathLike | None = None,
    exclude: str | Sequence[str] | None = None,
    ignore_columns: str | Sequence[str] | None = None,
    table: str | Sequence[str] | None = None,
    tier: str | Sequence[str] | None = None,
    time_unit: str | None = None,
    first_channel: int | None = None,
) -> "pandas.DataFrame":
    """Extract one row of unscaled features for each usable utterance.

    Parameters
    ----------
    corpus : path or DataFrame
        A directory, a table, a corpus.toml or the name of a corpus to download. It needs no labels.
    out : path, optional
        A CSV file for the table.
    kind : {"prosody", "contours", "mfcc", "supervector", "encoder"}
        The extractor. Frame-level features are averaged. "supervector" fits its UBM to this whole corpus, so
        cross-validating on that table would leak test audio into the features.
    options : mapping, optional
        The extractor's parameters.
    overrides : mapping, optional
        Parameters that take precedence over `options`.

    Returns
    -------
    DataFrame of shape (n_utterances, n_metadata_columns + n_features)
        Each utterance's metadata, and then its features.
    """
    reading_options = select_options(CorpusOptions, locals())
    from emovote.analysis.feature_table import build_feature_steps, build_feature_table
    from emovote.report.prediction_writers import write_feature_table

    reject_empty_paths(corpus=corpus)
    steps = build_feature_steps(kind, {**(options or {}), **(overrides or {})}, device)
    with (
        OutputGuard(files=[out], inputs=[corpus], overwrite=overwrite) as guard,
        open_resources(jobs, device) as resources,
    ):
        (loaded_corpus,) = read_corpora([corpus], reading_options, resources.cache.download_directory, labelled=False)
        guard.validate_paths(iter_corpus_files([loaded_corpus]))
        metadata, values = build_feature_table(loaded_corpus, steps, resources)
        if out:
            guard.write_file(Path(out), lambda path: write_feature_table(path, metadata, values))
    return metadata.join(values)


def cache(*, clear: bool = False) -> dict[str, Any]:
    """Return the location and the usage of the feature cache.

    Parameters
    ----------
    clear : bool
        Delete the cached features first. Downloaded corpora stay.

    Returns
    -------
    dict
        The cache's directory as "folder", its "limit_bytes", and "parts": the "entries" and "bytes" of each section.
    """
    feature_cache = Cache.from_environment()
    if clear:
        feature_cache.clear()
    return {
        "folder": str(feature_cache.root),
        "limit_bytes": feature_cache.limit_bytes,
        "parts": feature_cache.measure_usage(),
    }
