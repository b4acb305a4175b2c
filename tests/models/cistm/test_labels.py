import numpy as np
import pytest
from sklearn.svm import SVC

from tomolens.models.cistm.estimators import CISTM

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["fit", "search"])
@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.array([1, np.nan] * 6), "NaN"),
        (np.array(["benign", np.nan] * 6, dtype=object), "NaN"),
        (np.array([1, np.inf] * 6), "infinity"),
        (np.array([0.2, 0.7] * 6), "continuous"),
    ],
)
def test_invalid_labels_raise_as_in_scikit_learn(method, labels, cause):
    X = np.random.default_rng(0).normal(size=(12, 1, 4, 4))
    with pytest.raises(ValueError, match=cause):
        SVC().fit(X.reshape(12, -1), labels)
    with pytest.raises(ValueError, match=cause):
        getattr(CISTM(), method)(X, labels)
