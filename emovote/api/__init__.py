"""Each command of the command line, as a function of the same name."""

from emovote.core.lazy import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "corpora": ("cache", "check", "features"),
        "experiments": ("demo", "evaluate", "sweep"),
        "models": ("load", "predict", "train"),
        "runs": ("compare", "load_run", "select"),
    },
)
