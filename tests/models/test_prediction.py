import numpy as np
import pytest

from tomolens.models.calibration import Calibration, PlattParameters
from tomolens.models.prediction import predict_lesion

PLATT = PlattParameters(slope=1, intercept=0, prevalence=0.5, benign_below=0.1, malignant_from=0.7)
CALIBRATION = Calibration(fusion_weight=0.5, sensitivity=0.9, specificity=0.9, lines={"dbt": PLATT})


def predict_from_members(member_scores, aggregate="median", **options):
    return predict_lesion(
        CALIBRATION, "dbt", member_scores=np.array(member_scores), aggregate=aggregate, **options
    )


@pytest.mark.parametrize(
    ("aggregate", "member_scores"), [("median", [0.6, 0.9, 0.95]), ("mean", [0.8, 0.95, 0.95])]
)
def test_malignancy_odds_are_the_geometric_mean_of_the_component_odds(aggregate, member_scores):
    prediction = predict_from_members(member_scores, aggregate, cistm_score=0.5)
    assert prediction.component_scores == pytest.approx({"fusion": 0.9, "cistm": 0.5})
    assert prediction.malignancy == pytest.approx(0.75)  # odds of 9 and 1 give 3
    assert (prediction.verdict, prediction.warnings) == ("malignant", [])


def test_disagreeing_members_add_a_warning_and_prevent_a_verdict():
    prediction = predict_from_members([0.1, 0.9, 0.95], cistm_score=0.5)
    [warning] = prediction.warnings
    assert all(value in warning for value in ("0.10", "0.95"))
    assert prediction.verdict == "indeterminate"


def test_for_processing_data_prevents_a_verdict():
    assert predict_from_members([], cistm_score=0.99).verdict == "malignant"
    assert predict_from_members([], cistm_score=0.99, for_processing=True).verdict == "indeterminate"
