"""Classifiers as scikit-learn estimators. All give probabilities, and none needs torch."""

from emovote.core.lazy import lazy_exports

PARTS = {
    "bp": "BPClassifier",
    "elman": "ElmanClassifier",
    "pnn": "PNNClassifier",
    "rbf": "RBFClassifier",
    "ridge": "RidgeClassifier",
    "svm": "SVMClassifier",
}

__getattr__, __all__ = lazy_exports(__name__, {module: (name,) for module, name in PARTS.items()})
