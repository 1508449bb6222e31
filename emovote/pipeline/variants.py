"""Select the variants of a segment whose features are extracted.

A variant is the name of an augmentation, or "" for the original samples. A segment's first variant is predicted, and
any others are augmented training samples. A segment without variants is rejected.
"""

from dataclasses import dataclass
from typing import Protocol, Self

from emovote.audio.segmentation.segments import SegmentInfo
from emovote.core.errors import Rejection
from emovote.recipes.recipe import Recipe

ORIGINAL = ""
# The variant from which a transform learns nuisance directions, and the number of training segments that get it.
DEGRADED, DEGRADED_SEGMENT_COUNT = "degraded", 140
TELEPHONE_BAND = Rejection(
    "telephone band",
    "it has nothing above 4 kHz, and this model was trained only on wideband speech, so its prediction would be "
    "unreliable. Use the built-in model, or train again with the recipe 'classic' or with augment = [\"telephone\"]",
)
# A model does not support a band that made up less than this fraction of its training set.
_MIN_BAND_FRACTION = 0.1
_PREFERRED_START_SECONDS = 30
_OVERSAMPLING_FACTOR = 1.3  # a training set is usually four fifths of the corpus


def compute_degradation_rank(info: SegmentInfo) -> float:
    """Return a pseudorandom rank in [0, 1) from the audio alone, plus 1 for a late segment of a long recording."""
    return int(info.digest[:8], 16) / 16**8 + (info.start > _PREFERRED_START_SECONDS)


class VariantSelector(Protocol):
    def select_variants(self, info: SegmentInfo) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class TrainingVariants:
    """For training: the original segment, and one variant per augmentation.

    A fit also requests the degraded variant of its lowest segments by `compute_degradation_rank`. Extracting about
    `degraded_fraction` of all segments in advance changes no result, and avoids decoding their recordings again.
    """

    augmentations: tuple[str, ...] = ()
    degraded_fraction: float = 0.0

    @classmethod
    def from_recipe(cls, recipe: Recipe, utterance_count: int) -> Self:
        fraction = min(_OVERSAMPLING_FACTOR * DEGRADED_SEGMENT_COUNT / utterance_count, 1.0)
        return cls(recipe.augment, fraction if recipe.has_robust_recognizer else 0.0)

    def select_variants(self, info: SegmentInfo) -> tuple[str, ...]:
        is_degraded = compute_degradation_rank(info) < self.degraded_fraction
        return (ORIGINAL, *self.augmentations, DEGRADED) if is_degraded else (ORIGINAL, *self.augmentations)


@dataclass(frozen=True)
class PredictionVariants:
    """For prediction: low-pass wideband speech for a telephone model, and reject the opposite mismatch."""

    narrowband_fraction: float
    has_telephone_augmentation: bool

    def select_variants(self, info: SegmentInfo) -> tuple[str, ...]:
        if info.is_narrowband:
            return (
                (ORIGINAL,) if self.narrowband_fraction >= _MIN_BAND_FRACTION or self.has_telephone_augmentation else ()
            )
        return ("narrowed",) if self.narrowband_fraction > 1 - _MIN_BAND_FRACTION else (ORIGINAL,)
