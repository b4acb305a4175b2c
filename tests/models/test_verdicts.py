"""When a model withholds a verdict, and how it combines linked views. The networks are fakes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pydicom import uid

from support.dicom_files import build_mammogram, write_dicom
from tomolens import Lesion, Stack
from tomolens.core.frame_source import ArraySource
from tomolens.core.stack_info import ImageKind, StackInfo
from tomolens.imaging.crops import CropSettings
from tomolens.imaging.phantom import generate_phantom
from tomolens.io.read import read_stack
from tomolens.models.calibration import Calibration, PlattParameters
from tomolens.models.card import ModelCard
from tomolens.models.cistm.settings import CistmSettings
from tomolens.models.detection.manifest import DetectorManifest
from tomolens.models.model import Model

PHANTOM = generate_phantom((1, 200, 160))
BOX, OTHER_BOX = PHANTOM.spiculated, PHANTOM.smooth
PLATT = PlattParameters(slope=1, intercept=0, prevalence=0.4, benign_below=0.1, malignant_from=0.7)
FILM_ONLY = {"acquisitions": ("film",), "collection": "CBIS-DDSM"}
DETECTOR = DetectorManifest(
    settings={},
    thresholds={"dbt": {"candidate": 0.5, "lesion": 0.3}, "mammogram": {"candidate": 0.5, "lesion": 0.1}},
    results={
        "dbt": {
            "sensitivities": [{"false_marks_per_image": 2, "sensitivity": 0.81, "interval": (0.7, 0.9)}],
            "lesions": 56,
            "patients": 34,
            "single_slices": True,
        }
    },
)


def create_model(malignancies, lesion_probabilities=None, **mammogram_fields):
    """The model returns `malignancies` in call order. `lesion_probabilities` is by box."""
    outputs, settings = iter(malignancies), CistmSettings(slices=1, spacing_mm=None, outline=False)
    lines = {"dbt": PLATT, "mammogram": PLATT.model_copy(update=mammogram_fields)}
    card = ModelCard(
        name="fake", licence="", credit="", crop=CropSettings(), quality=None, quality_checksum=None,
        quality_types=(), fusion=None, member_checksums=(), cistm=settings, kinds=("mass",), about={},
        calibration=Calibration(fusion_weight=0, sensitivity=0.9, specificity=0.9, lines=lines),
        detector=DETECTOR if lesion_probabilities else None, random_start=False, synthetic_data=False,
        results={"mammogram": {"auc": 0.85, "interval": (0.8, 0.9), "lesions": 9, "patients": 9}},
        validation="",
    )  # fmt: skip
    cistm = SimpleNamespace(settings=settings, predict_probabilities=lambda _: np.array([next(outputs)]))
    detector = SimpleNamespace(verify_lesion=lambda stack, lesion: lesion_probabilities[lesion])
    return Model(card, None, None, None, {}, cistm, detector if lesion_probabilities else None)


def create_stack(pixels=PHANTOM.volume, image_type="dbt", **fields):
    return Stack(ArraySource(pixels), StackInfo(image_type=image_type, **fields))


@pytest.mark.parametrize(
    ("image_type", "probability", "is_recognized"),
    [("dbt", 0.29, False), ("dbt", 0.3, True), ("mammogram", 0.29, True), ("mammogram", 0.09, False)],
)
def test_verdict_requires_the_lesion_threshold_of_the_image_type(image_type, probability, is_recognized):
    score = create_model([0.05], {BOX: probability}).classify(create_stack(image_type=image_type), BOX)
    assert (score.lesion_probability, score.is_lesion_recognized) == (probability, is_recognized)
    assert score.verdict == ("benign" if is_recognized else "indeterminate")
    assert score.malignancy == pytest.approx(0.05)
    assert any("does not exclude cancer" in note for note in score.notes) != is_recognized


def test_inverted_image_gets_no_verdict_unless_the_model_has_no_detector():
    stack, box = create_stack(1023 - PHANTOM.volume), Lesion(0, 130, 5, 25, 25)
    score = create_model([0.05], {box: 0.99}).classify(stack, box)
    assert (score.verdict, score.is_lesion_recognized) == ("indeterminate", False)
    score = create_model([0.05]).classify(stack, box)
    assert (score.verdict, score.lesion_probability, score.is_lesion_recognized) == ("benign", None, True)


@pytest.mark.parametrize(
    ("fields", "malignancy", "verdict"),
    [
        ({"image_type": "dbt"}, 0.9, "malignant"),
        ({"header_acquisition": "film", "collection": "CBIS-DDSM"}, 0.9, "malignant"),
        ({"header_acquisition": "film"}, 0.9, "indeterminate"),
        ({"header_acquisition": "digital"}, 0.55, "indeterminate"),
        ({"kind": ImageKind.SYNTHETIC_2D}, 0.55, "indeterminate"),
        ({}, 0.55, "indeterminate"),
    ],
)
def test_calibration_applies_only_to_its_acquisition_and_collection(fields, malignancy, verdict):
    stack = create_stack(**{"image_type": "mammogram"} | fields)
    score = create_model([0.9], **FILM_ONLY).classify(stack, BOX)
    assert (score.malignancy, score.verdict) == (pytest.approx(malignancy), verdict)
    assert any("CBIS-DDSM" in note for note in score.notes) == (verdict == "indeterminate")
    legacy_score = create_model([0.9]).classify(stack, BOX)
    assert (legacy_score.malignancy, legacy_score.verdict) == (pytest.approx(0.9), "malignant")


@pytest.mark.parametrize(
    ("attributes", "collection", "acquisition"),
    [
        ({}, "", "digital"),
        ({"DetectorType": "FILM"}, "", "film"),
        ({"SeriesDescription": "L CC C-View"}, "", "synthetic_2d"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, "", "unstated"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "ConversionType": "DF"}, "", "film"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, "CBIS-DDSM", "film"),
    ],
)
def test_acquisition_is_read_from_the_header(tmp_path, attributes, collection, acquisition):
    dataset = build_mammogram(PHANTOM.volume[0], **attributes)
    dataset.private_block(0x0013, "CTP", create=True).add_new(0x10, "LO", collection)
    info = read_stack(write_dicom(dataset, tmp_path / "image.dcm")).info
    assert (info.acquisition, info.collection) == (acquisition, collection)


def test_fitted_calibration_records_the_acquisitions_with_enough_patients():
    acquisitions = ["film"] * 90 + ["digital"] * 20 + ["synthetic_2d"] * 3 + [None] * 27
    calibration = Calibration.fit(
        {"fusion": np.random.default_rng(0).random(140)},
        np.arange(140) % 2 == 0,
        ["mammogram" if acquisition else "dbt" for acquisition in acquisitions],
        np.arange(140),
        sensitivity=0.9,
        specificity=0.9,
        acquisitions=acquisitions,
    )
    assert calibration.lines["mammogram"].acquisitions == ("digital", "film")
    assert calibration.lines["dbt"].acquisitions is None


def test_card_names_the_measured_population_and_the_detector_results():
    card = create_model([], {BOX: 1}, **FILM_ONLY).card
    assert "scanned film from CBIS-DDSM: 0.85" in card.headline()[0]
    [line] = card.list_detection_results()
    assert all(text in line for text in ("0.81", "0.70", "per slice", "34 patients"))
    assert "single slices" in card.to_markdown()


def test_linked_views_get_one_score_from_the_mean_logit():
    cc, mlo = (create_stack(projection="cc"), BOX), (create_stack(projection="mlo"), OTHER_BOX)
    first = create_model([0.5, 0.9]).classify(*cc, partner=mlo)
    second = create_model([0.9, 0.5]).classify(*mlo, partner=cc)
    assert first.malignancy == second.malignancy == pytest.approx(0.75)  # odds of 1 and 9 give 3
    assert (first.verdict, second.verdict) == ("malignant", "malignant")
    assert (first.cistm, second.cistm) == (0.5, 0.9)


def test_unreliable_linked_view_prevents_the_verdict_of_both():
    cc, mlo = (create_stack(projection="cc"), BOX), (create_stack(for_processing=True), OTHER_BOX)
    for own, partner in [(cc, mlo), (mlo, cc)]:
        assert create_model([0.9, 0.9]).classify(*own, partner=partner).verdict == "indeterminate"


@pytest.mark.parametrize(
    ("fields", "box"),
    [
        ({"projection": "cc"}, BOX),
        ({"projection": "mlo", "study_uid": "1.3"}, BOX),
        ({"projection": "mlo"}, OTHER_BOX),
        ({"projection": "mlo"}, Lesion(0, 150, 0, 10, 10)),
        ({"projection": "mlo"}, replace(BOX, subtype="calcifications")),
    ],
    ids=["same projection", "other study", "unrecognized", "air", "out of scope"],
)
def test_unusable_linked_view_does_not_change_the_malignancy(fields, box):
    model = create_model([0.9, 0.01], {BOX: 0.9, OTHER_BOX: 0.01})
    stack = create_stack(projection="cc", study_uid="1.2")
    score = model.classify(stack, BOX, partner=(create_stack(**fields), box))
    assert (score.malignancy, score.verdict) == (pytest.approx(0.9), "malignant")
