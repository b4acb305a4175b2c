import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from tomolens.models.calibration import Calibration


def generate_cases(count, separation, seed):
    """Return labels, and scores whose logits are three times too large."""
    labels = np.arange(count) % 2 == 1
    evidence = np.random.default_rng(seed).normal(separation * (labels - 0.5))
    return labels, expit(3 * max(separation, 0.3) * evidence / 2)


def fit_calibration(fusion, cistm, labels, types=None, patients=None):
    types = types or ["dbt"] * len(labels)
    patients = np.arange(len(labels)) if patients is None else patients
    scores = {"fusion": fusion} | ({} if cistm is None else {"cistm": cistm})
    return Calibration.fit(scores, labels, types, patients, sensitivity=0.95, specificity=0.9)


def predict_verdicts(calibration, scores):
    malignancy = calibration.predict_malignancy({"fusion": scores}, ["dbt"] * len(scores))
    return np.array([calibration.get_verdict(score, "dbt") for score in malignancy])


def test_calibrated_probabilities_match_observed_frequencies():
    labels, scores = generate_cases(4000, 1.5, 0)
    new_labels, new_scores = generate_cases(20_000, 1.5, 1)
    malignancy = fit_calibration(scores, None, labels).predict_malignancy(
        {"fusion": new_scores}, ["dbt"] * 20_000
    )
    for low in (0, 0.25, 0.5, 0.75):
        in_bin = (malignancy >= low) & (malignancy < low + 0.25)
        assert new_labels[in_bin].mean() == pytest.approx(malignancy[in_bin].mean(), abs=0.03)


@pytest.mark.slow
def test_the_stated_sensitivity_and_specificity_hold_on_new_patients():
    # The whole population, by its quantiles: a sample would add its own error to every trial.
    new_labels = np.arange(2000) % 2 == 1
    new_scores = expit(3 * (np.repeat(norm.ppf((np.arange(1000) + 0.5) / 1000), 2) + 2 * (new_labels - 0.5)))
    targets_met = []
    for seed in range(60):
        labels, scores = generate_cases(300, 2, seed)
        verdicts = predict_verdicts(fit_calibration(scores, None, labels), new_scores)
        assert {"benign", "malignant"} <= set(verdicts)
        targets_met.append(
            [
                np.mean(verdicts[new_labels] != "benign") >= 0.95,
                np.mean(verdicts[~new_labels] != "malignant") >= 0.9,
            ]
        )
    assert np.mean(targets_met, axis=0).min() >= 0.8  # the limits are set with 90 % confidence


def test_many_lesions_of_few_patients_cannot_support_benign():
    labels, scores = generate_cases(400, 4, 0)
    assert "benign" in predict_verdicts(fit_calibration(scores, None, labels), scores)
    assert "benign" not in predict_verdicts(
        fit_calibration(scores, None, labels, patients=np.arange(400) % 40), scores
    )


def test_uninformative_model_gives_no_verdict():
    labels, scores = generate_cases(1000, 0, 0)
    assert set(predict_verdicts(fit_calibration(scores, None, labels), scores)) == {"indeterminate"}


def test_uninformative_component_gets_little_weight():
    (labels, informative), (_, noise) = generate_cases(2000, 1.5, 0), generate_cases(2000, 0, 1)
    noise = expit(4 * np.log(noise / (1 - noise)))
    assert fit_calibration(informative, noise, labels).fusion_weight >= 0.9
    assert fit_calibration(noise, informative, labels).fusion_weight <= 0.1


def test_unknown_image_type_gets_the_lowest_slope_and_no_verdict():
    (labels, strong), (_, weak) = generate_cases(600, 3, 0), generate_cases(600, 0, 1)
    types = ["mammogram"] * 600 + ["dbt"] * 600
    calibration = fit_calibration(np.concatenate([strong, weak]), None, np.tile(labels, 2), types)
    film, dbt, unknown = calibration.predict_malignancy(
        {"fusion": np.full(3, 0.99)}, ["mammogram", "dbt", None]
    )
    assert unknown == dbt < film
    assert calibration.get_verdict(film, "mammogram") == "malignant"
    assert (
        calibration.get_verdict(film, None)
        == calibration.get_verdict(film, "mammogram", is_unreliable=True)
        == "indeterminate"
    )
