import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from tomolens.core.errors import ImageError, TableError, TrainingError
from tomolens.workflows.evaluation.bootstrap import (
    PatientBootstrap,
    compute_correlations,
)
from tomolens.workflows.evaluation.comparisons import compare_models
from tomolens.workflows.evaluation.predictions import read_predictions
from tomolens.workflows.evaluation.report import write_evaluation

pytestmark = pytest.mark.slow

MARKUP = '<script>alert("x")</script> $\\bad$ 乳房'
EFFECT_SIZES = {
    "malignancy": 1.5,
    "fusion": 1.4,
    "fusion_mean": 1.4,
    "member:resnet18": 1.5,
    "baseline:resnet18": 0.3,
    "member:alexnet": 0.8,
    "baseline:alexnet": 0.9,
    "cistm": 1.0,
    "kstm1": 0.9,
    "kstm3": 0.0,
}


def create_predictions(patients=60, repeats=3):
    """Return two lesions per patient, scored by models with `EFFECT_SIZES`."""
    rng = np.random.default_rng(0)
    row = np.tile(np.arange(2 * patients), repeats)
    patient = row // 2
    malignant = patient % 3 == 0
    table = pd.DataFrame(
        {
            "file": [f"images/{index}.png" for index in row],
            "x": "10",
            "patient_id": [f"00{index}" for index in patient],
            "row": row,
            "repeat": np.repeat(np.arange(repeats), 2 * patients),
            "fold": patient % 4,
            "label": np.where(malignant, "malignant", "benign"),
            "subtype": np.where(patient % 2, "mass", MARKUP),
            "histology": np.where(malignant, "=IDC", ""),
        }
    )
    for column, effect_size in EFFECT_SIZES.items():
        noise = rng.normal(size=2 * patients)[row] + rng.normal(0, 0.3, len(row))
        table[column] = 1 / (1 + np.exp(-effect_size * (malignant - 0.5) - noise))
    verdicts = np.array(["benign", "indeterminate", "malignant"])
    return table.assign(verdict=verdicts[np.digitize(table["malignancy"], [0.3, 0.7])])


def create_quality_predictions():
    rng = np.random.default_rng(0)
    label = rng.uniform(0.2, 0.9, 90)
    table = pd.DataFrame({"patient_id": np.arange(90) // 9, "kind": ["blur", "gamma", "clean"] * 30})
    table["label"] = np.where(table["kind"] == "clean", 1, label)
    return table.assign(predicted=table["label"] + rng.normal(0, 0.05, 90))


class ReportPage(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.urls, self.text = [], [], ""
        self.feed((directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    directory, table = tmp_path_factory.mktemp("report"), create_predictions()
    metrics = write_evaluation(
        table,
        directory,
        title=MARKUP,
        about={"Data": MARKUP},
        warnings=["Three patients were trained on."],
        get_thumbnail=lambda row: np.full((160, 160), row, np.uint8),
        parameter_counts={"resnet18": 11_000_000, "alexnet": 57_000_000},
        quality_predictions=create_quality_predictions(),
        other_predictions=table.assign(malignancy=table["kstm3"]),
        by=["histology"],
    )
    return directory, table, metrics


def test_duplicates_and_repeats_do_not_narrow_intervals(tmp_path):
    single = create_predictions(repeats=1)
    repeated = pd.concat([single.assign(repeat=repeat) for repeat in range(5)])
    first, second = (write_evaluation(table, tmp_path) for table in (single, repeated))
    for name in ("auc_interval", "accuracy_interval", "f1_interval", "confusion", "lesions"):
        assert second[name] == pytest.approx(first[name])
    p_values = [metrics["tomoqa_effect"]["members"]["resnet18"]["mcnemar_p"] for metrics in (first, second)]
    assert p_values[0] == pytest.approx(p_values[1])
    copied = (
        PatientBootstrap(repeated["label"], repeated["patient_id"])
        .compute_metrics(repeated["malignancy"])
        .auc
    )
    assert copied.interval == pytest.approx(first["auc_interval"])


def test_correlations_match_scipy():
    table = create_quality_predictions()
    actual = compute_correlations(table["label"], table["predicted"], table["patient_id"])
    assert actual.plcc.value == pytest.approx(stats.pearsonr(table["label"], table["predicted"])[0])
    assert actual.srocc.value == pytest.approx(stats.spearmanr(table["label"], table["predicted"])[0])
    assert actual.srocc.interval[0] < actual.srocc.value < actual.srocc.interval[1]


def test_metrics_are_means_over_repeats(full_report):
    _, table, metrics = full_report
    repeats = [group for _, group in table.groupby("repeat")]

    def compute_aucs(column):
        return [roc_auc_score(group["label"], group[column]) for group in repeats]

    assert metrics["auc"] == pytest.approx(np.mean(compute_aucs("malignancy")))
    assert np.trapezoid(metrics["roc"]["sensitivity"]["cistm"], dx=1 / 200) == pytest.approx(
        np.mean(compute_aucs("cistm")), abs=0.005
    )
    patients = [group.groupby("patient_id")[["label", "malignancy"]].max() for group in repeats]
    by_patient = np.mean([roc_auc_score(group["label"], group["malignancy"]) for group in patients])
    assert metrics["by_patient"]["auc"] == pytest.approx(by_patient)
    assert (metrics["lesions"], metrics["malignant"], metrics["patients"], len(metrics["folds"])) == (
        120,
        40,
        60,
        12,
    )
    kstm = metrics["cistm_against_kstm"]["methods"]["kstm1"]
    assert kstm["auc"]["deviation"] == pytest.approx(np.std(compute_aucs("kstm1"), ddof=1))
    assert kstm["t_test_p"] == pytest.approx(
        stats.ttest_rel(compute_aucs("cistm"), compute_aucs("kstm1")).pvalue
    )


def test_tomoqa_effect_is_detected_only_where_present(full_report):
    effect = full_report[2]["tomoqa_effect"]
    improved, unchanged = effect["members"]["resnet18"], effect["members"]["alexnet"]
    assert improved["auc_difference_interval"][0] > 0
    assert unchanged["auc_difference_interval"][0] < 0 < unchanged["auc_difference_interval"][1]
    assert improved["mcnemar_p"] < 0.05 < unchanged["mcnemar_p"]
    assert effect["reference"] == "alexnet"
    assert improved["skill_score"] == pytest.approx(1 - unchanged["baseline_accuracy"] / improved["accuracy"])


def test_single_class_subgroup_has_accuracy_and_no_auc(full_report):
    metrics = full_report[2]
    malignant_group = metrics["by"]["histology"]["groups"]["=IDC"]
    assert malignant_group["auc"] is malignant_group["precision"] is None
    assert malignant_group["accuracy"] == pytest.approx(metrics["sensitivity"])
    assert metrics["tomoqa"]["by_distortion"]["clean"]["plcc"] is None


def test_misclassifications_are_sorted_by_error(full_report):
    _, table, metrics = full_report
    errors = (table["malignancy"] - (table["label"] == "malignant")).abs().groupby(table["row"]).mean()
    assert [entry["row"] for entry in metrics["mistakes"]] == list(errors.nlargest(18).index)


def test_other_model_lesions_match_in_any_order_and_directory():
    table = create_predictions(repeats=1)
    other = (
        table.iloc[:19:-1].assign(file="C:\\data\\" + table["file"], x=10.0).drop(columns=["row", "repeat"])
    )
    same = compare_models(table, other)
    assert (same.lesions, same.unshared, same.auc_difference.p) == (100, 20, 1)
    assert same.auc_difference.interval == pytest.approx([0, 0])
    worse = compare_models(table, other.assign(malignancy=other["kstm3"]))
    assert worse.auc_difference.interval[0] > 0
    assert worse.auc_difference.p < 0.01


def test_report_is_self_contained_and_escapes_text(full_report):
    directory, table, metrics = full_report
    page = ReportPage(directory)
    assert len(page.urls) == 8 + 18
    assert all(url.startswith("data:image/") for url in page.urls)
    assert "script" not in page.tags
    assert page.text.count(MARKUP) == 4
    for expected_text in (
        f"AUC {metrics['auc']:.3f}",
        "Three patients",
        "McNemar",
        "t-test",
        "SROCC",
        "other model",
    ):
        assert expected_text in page.text
    assert json.loads((directory / "metrics.json").read_text(), parse_constant=pytest.fail) == metrics
    assert "'=IDC" in (directory / "predictions.csv").read_text(encoding="utf-8")
    assert read_predictions(directory).to_dict("list") == table.map(str).to_dict("list")


def test_minimal_table_gives_report_without_optional_sections(tmp_path):
    def raise_missing_image(row):
        raise ImageError("The file has gone.")

    table = pd.DataFrame(
        {"patient_id": list("abcd"), "label": "benign", "malignancy": ["0.2", "0.7", "", "0.1"]}
    )
    other = table.assign(patient_id="z")
    metrics = write_evaluation(
        table.assign(cistm=""),
        tmp_path,
        by=["site"],
        other_predictions=other,
        get_thumbnail=raise_missing_image,
    )
    assert (metrics["auc"], metrics["specificity"]) == (None, pytest.approx(2 / 3))
    text = ReportPage(tmp_path).text
    for expected_text in ("site", "one class", "1 of 4 rows", "share no lesion", "Row 1"):
        assert expected_text in text
    for expected_text in ("TomoQA", "KSTM", "CISTM", "across folds"):
        assert expected_text not in text


def test_chance_level_auc_is_flagged(tmp_path):
    table = create_predictions(repeats=1)
    write_evaluation(table[["patient_id", "label"]].assign(malignancy=table["kstm3"]), tmp_path)
    assert "chance" in ReportPage(tmp_path).text


def test_table_without_scores_is_rejected_and_nothing_is_written(tmp_path):
    with pytest.raises(TrainingError):
        write_evaluation(create_predictions(4, 1).assign(malignancy=np.nan), tmp_path)
    assert not list(tmp_path.iterdir())


def test_table_without_required_column_is_rejected(tmp_path):
    (tmp_path / "lesions.csv").write_text("patient_id,label\na,benign\n")
    with pytest.raises(TableError, match="malignancy"):
        read_predictions(tmp_path / "lesions.csv")


def test_constant_folds_and_other_model_overlap_are_reported(full_report, tmp_path):
    table = create_predictions(repeats=1)[["patient_id", "row", "fold", "label", "malignancy"]]
    other = table.assign(model="other 1a2b", seen_in_training=np.where(table["row"] < 10, "yes", "no"))
    constant = table.assign(malignancy=table["malignancy"].where(table["fold"] > 0, 0.4))
    metrics = write_evaluation(constant, tmp_path, other_predictions=other, bad_rows=["Line 3: no file."])
    fold_aucs = [roc_auc_score(group["label"], group["malignancy"]) for _, group in constant.groupby("fold")]
    assert metrics["mean_fold_auc"] == pytest.approx(np.mean(fold_aucs))
    for expected_text in ("1 of 4 folds", "other 1a2b", " 10 of ", "Line 3: no"):
        assert expected_text in ReportPage(tmp_path).text
    assert not any(text in " ".join(full_report[2]["warnings"]) for text in ("constant", "shared lesions"))
