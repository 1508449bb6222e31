"""Rules that turn several opinions into one decision. Arrays only: `votes` is voters x utterances x classes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
