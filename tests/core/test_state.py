"""A component gives equal outputs after its state is saved and loaded, or else saving it raises an error."""

import threading
from functools import cached_property

import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.decomposition import NMF, PCA, FastICA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import PowerTransformer, StandardScaler
from sklearn.svm import SVC

from emovote import EmovoteError
from emovote.core.storage.state import get_state, read_state, set_state, write_state

LABELS = np.arange(60) % 3
X = np.abs(np.random.default_rng(0).normal(LABELS[:, None], 1, (60, 10)))


class Plugin(BaseEstimator):
    def __init__(self, width=None):
        self.width = width
        self._means = None
        self._seen = {}
        self._inner = LogisticRegression()
        self._constants = [np.array([1, np.nan]), "text", np.tanh]
        self._lock = threading.Lock()

    @cached_property
    def _window(self):
        return np.hanning(8)


@pytest.mark.parametrize(
    ("attribute", "fit"),
    [
        ("_new", lambda component: setattr(component, "_new", X)),
        ("_new_", lambda component: setattr(component, "_new_", X)),
        ("public", lambda component: setattr(component, "public", X)),
        ("_tol", lambda component: setattr(component, "_tol", 1)),
        ("_means", lambda component: setattr(component, "_means", X.mean(0))),
        ("_seen", lambda component: component._seen.update(a=1)),
        ("_inner", lambda component: component._inner.fit(X, LABELS)),
        ("_constants", lambda component: component._constants[0].fill(0)),
        ("model_", lambda component: setattr(component, "model_", LogisticRegression())),
        ("means_", lambda component: setattr(component, "means_", {0: X[0]})),
        ("trees_", lambda component: setattr(component, "trees_", np.array([object()]))),
        ("spectrum_", lambda component: setattr(component, "spectrum_", np.fft.fft(X))),
    ],
)
def test_state_that_would_be_lost_is_rejected_by_name(attribute, fit):
    component = Plugin()
    component.window_ = component._window
    assert list(get_state(component)) == ["window_"]
    fit(component)
    with pytest.raises(EmovoteError, match=f"Plugin cannot be saved.*'{attribute}'"):
        get_state(component)


def test_an_option_that_the_fit_changed_is_rejected():
    with pytest.raises(EmovoteError, match="'width'"):
        get_state(Plugin().set_params(width=0.3), unfitted=Plugin())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "component_class",
    [
        *(FastICA, KMeans, LinearDiscriminantAnalysis, LogisticRegression, MiniBatchKMeans),
        *(MLPClassifier, NMF, Nystroem, PCA, RBFSampler, StandardScaler),
    ],
)
def test_scikit_learn_estimators_round_trip_despite_private_attributes(component_class, tmp_path):
    component = component_class().fit(X, LABELS)
    write_state(tmp_path / "state", get_state(component), kind="test", version=1)
    loaded = set_state(clone(component), read_state(tmp_path / "state", kind="test", version=1))
    method = "predict_proba" if hasattr(component, "predict_proba") else "transform"
    np.testing.assert_allclose(getattr(loaded, method)(X), getattr(component, method)(X), atol=1e-9)


@pytest.mark.parametrize("component_class", [KNeighborsClassifier, PowerTransformer, SimpleImputer, SVC])
def test_scikit_learn_estimators_that_predict_from_private_state_are_rejected(component_class):
    with pytest.raises(EmovoteError, match=f"{component_class.__name__} cannot be saved"):
        get_state(component_class().fit(X, LABELS))
