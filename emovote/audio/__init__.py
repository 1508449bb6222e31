"""From recordings to stretches of speech: decoding, inspection, the segmenter, and degraded copies."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
