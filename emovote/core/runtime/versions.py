"""Library versions, for provenance and cache keys."""

import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from emovote import __version__

_LIBRARIES = "numpy scipy scikit-learn praat-parselmouth python-speech-features av onnxruntime torch transformers"


def get_environment_versions() -> dict[str, str]:
    """Return the versions that a run or a model card records."""
    return {"emovote": __version__, "python": platform.python_version(), **get_library_versions(*_LIBRARIES.split())}


def get_library_versions(*libraries: str) -> dict[str, str]:
    """Return the version of each library that is installed."""
    return {library: _get_version(library) for library in libraries if _get_version(library)}


@cache
def _get_version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return ""
