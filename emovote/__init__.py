"""Speech emotion recognition by letting recognizers vote."""

import os
import sys
import warnings
from pathlib import Path

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.4.0"

# ONNX Runtime reads this variable once, when it is imported. Every process that runs our code imports this package
# first, which includes joblib and Dask workers.
if "onnxruntime" in sys.modules and os.environ.get("ORT_DISABLE_TELEMETRY", "").lower() not in ("1", "true"):
    sys.modules["onnxruntime"].disable_telemetry_events()
    warnings.warn(
        "onnxruntime was imported before emovote, with its telemetry enabled. emovote has disabled further events, "
        "but cannot stop the uploader. Import emovote first, or set ORT_DISABLE_TELEMETRY=1.",
        RuntimeWarning,
        stacklevel=2,
    )
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# In the repository's root, this source directory shadows the installed package. The subpackages that setuptools'
# package-dir installs inside it are then its siblings.
if not Path(__path__[0], "fusion").is_dir():
    __path__.append(str(Path(__path__[0]).parent))
