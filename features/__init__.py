"""From recordings to numbers: the audio gate, extractors and transforms."""

from emovote.core.lazy import lazy_exports

PARTS = {
    "contours": "Contours",
    "encoder": "Encoder",
    "mfcc": "MFCC",
    "pca": "EnergyPCA",
    "prosody": "Prosody",
    "supervector": "Supervector",
    "zscore": "ZScore",
}

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "audio": ("Clip", "load_audio", "stream_audio"),
        "extractor": ("BaseExtractor",),
        "encoder": ("Encoder",),
        "pca": ("EnergyPCA",),
        "signal_extractors": ("Contours", "MFCC", "Prosody"),
        "supervector": ("Supervector",),
        "zscore": ("ZScore",),
    },
)
