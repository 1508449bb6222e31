"""CNNs that judge one-second segments (Simić et al.). Only training and prediction need torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
