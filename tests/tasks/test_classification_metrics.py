"""A rejected utterance counts as an error in every classification metric."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from support.report import with_recipe

from emovote.analysis.diagnostics import compute_contributions, compute_diversity
from emovote.analysis.subset_explorer import explore_subsets
from emovote.core.probability import REJECTED, to_class_indices
from emovote.recipes.loading import load_recipe
from emovote.tasks.classification.metrics import compute_classification_metrics


def test_a_nan_row_has_no_predicted_class():
    assert to_class_indices(np.array([[[0.2, 0.8], [np.nan, np.nan], [0.6, 0.4]]])).tolist() == [[1, REJECTED, 0]]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(REJECTED, 2)), min_size=1))
def test_metrics_with_rejections_match_scikit_learn(pairs):
    y_true, y_pred = np.array(pairs).T
    scores, classes = compute_classification_metrics(y_true, y_pred, ["a", "b", "c"]), [0, 1, 2]
    expected = metrics.precision_recall_fscore_support(y_true, y_pred, labels=classes, zero_division=0)
    np.testing.assert_allclose([list(row.values()) for row in scores["classes"].values()], np.transpose(expected))
    assert scores["uar"] == pytest.approx(metrics.balanced_accuracy_score(y_true, y_pred))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(y_true, y_pred))
    assert scores["confusion"] == metrics.confusion_matrix(y_true, y_pred, labels=classes).tolist()
    assert scores["refused"] == y_pred.tolist().count(REJECTED)


@pytest.fixture
def half_rejected_run(ann_run):
    """A run whose votes are all correct, with every utterance of the first 2 of 4 classes rejected."""
    folds = []
    for fold in ann_run.folds:
        y_true = ann_run.all_y_true[fold.test]
        votes = np.where(y_true[:, None] < 2, np.nan, np.eye(4)[y_true])
        folds.append(replace(fold, votes=dict.fromkeys(fold.votes, votes)))
    return replace(ann_run, folds=folds)


def test_diagnostics_count_rejections_as_errors(half_rejected_run):
    assert compute_diversity(half_rejected_run)["oracle"] == pytest.approx(0.5)
    assert set(compute_contributions(half_rejected_run).values()) == {0}
    run = with_recipe(half_rejected_run, {"sign": {}, "max": {"rule": "max"}})
    for method in explore_subsets(run, load_recipe(run.recipe)):
        np.testing.assert_allclose(list(method.scores.values()), 0.5)
