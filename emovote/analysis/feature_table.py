"""Export of a corpus's features as a table with one row per utterance."""

import logging
from typing import Any

import numpy as np
import pandas

from emovote.audio.segmentation.segmenter import JoinedSegmentation
from emovote.core.contracts import get_role
from emovote.core.errors import EmovoteError, make_unknown_name_error
from emovote.core.runtime.process import limit_blas_threads
from emovote.core.text import format_count
from emovote.corpus.records import Corpus
from emovote.evaluation.dataset_builder import log_exclusions
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.resources import Resources
from emovote.pipeline.variants import TrainingVariants
from emovote.recipes.loading import get_pinned_options
from emovote.recipes.recipe import Step
from emovote.recipes.registry import find_component, list_component_names
from emovote.recipes.schema import parse_step

log = logging.getLogger(__name__)

_FIELD_BY_COLUMN = {
    "utterance": "id",
    **{name: name for name in ("file", "start", "end", "speaker", "gender", "label")},
}
_NO_SPEECH_WARNING = "no speech: the features describe the whole sound"


def build_feature_steps(kind: str, options: dict[str, Any], device: str) -> list[Step]:
    """Build the extractor step for `kind`, followed by its transform if it has one."""
    if kind == "supervector":
        return [parse_step("mfcc", "mfcc", {}), parse_step(kind, kind, options)]
    if kind not in list_component_names() or get_role(find_component(kind)) != "extractor":
        extractors = [name for name in list_component_names() if get_role(find_component(name)) == "extractor"]
        raise make_unknown_name_error("kind of features", kind, [*extractors, "supervector"])
    step = parse_step(kind, kind, options)
    step.require_extra(f"The kind '{kind}'")
    return [parse_step(kind, kind, options | get_pinned_options(step, device))]


def build_feature_table(
    corpus: Corpus, steps: list[Step], resources: Resources
) -> tuple[pandas.DataFrame, pandas.DataFrame]:
    """Return the metadata and the features of the usable utterances, as two row-aligned tables."""
    extraction = Extraction.from_steps(JoinedSegmentation(), TrainingVariants(), steps[:1], resources, cached=True)
    dataset = Dataset.extract(corpus.utterances, extraction)
    log_exclusions([*corpus.excluded, *(issue for _, issue in dataset.unreadable)])
    if not dataset.utterances:
        raise EmovoteError(f"{corpus.name}: none of its files is usable.")
    last_component = steps[-1].build_component()
    values = dataset.select_features(np.arange(len(dataset.segments)))[steps[0].key]
    if len(steps) > 1:
        log.warning(
            "These features were fitted to every recording of %s, so a cross-validation on them learns from its test "
            "audio. `emovote evaluate` fits them within each fold.",
            corpus.name,
        )
        with limit_blas_threads():
            values = last_component.fit_transform(values)
    elif not isinstance(values, np.ndarray):
        values = np.array([frames.mean(0, dtype=np.float32) for frames in values])
    if hasattr(last_component, "get_feature_names_out"):
        names = list(last_component.get_feature_names_out())
    else:
        names = [f"{steps[-1].name}_{index}" for index in range(values.shape[1])]
    metadata = {column: dataset.collect_field(field) for column, field in _FIELD_BY_COLUMN.items()}
    has_speech = np.array([speech.info.has_speech for speech in dataset.segments])
    if not has_speech.all():
        metadata["warning"] = np.where(has_speech, "", _NO_SPEECH_WARNING)
        log.warning(
            "%s: no speech in %s; see the column 'warning'.", corpus.name, format_count(int((~has_speech).sum()), "row")
        )
    return pandas.DataFrame(metadata, dtype=object), pandas.DataFrame(values, columns=names)
