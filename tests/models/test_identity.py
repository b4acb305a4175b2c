"""Saved scores are keyed by a model's identity, so it must be the same in every release."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import create_model

from tomolens.models.card import ModelCard
from tomolens.models.directory import read_card

FORMAT_1_FIELDS = {
    *("weights_checksum", "quality_checksum", "member_checksums"),
    *("calibration", "crop", "quality", "fusion", "cistm"),
}


def add_field(settings, **values):
    extended = create_model("Extended", __base__=type(settings), added_later=(int, 3))
    return extended(**dict(settings), **values)


def test_bundled_model_identity_is_pinned():
    assert read_card().identity == "TomoLens 4587e882"


def test_released_bundled_model_keeps_its_identity():
    """The released model is the bundled classifier without the detector and the calibration's scope."""
    content = read_card().model_dump() | {"detector": None}
    content["calibration"]["lines"]["mammogram"] |= {"acquisitions": None, "collection": ""}
    assert ModelCard.model_validate(content).identity == "TomoLens d83027d3"


@given(
    learning_rate=st.floats(1e-15, 1),
    intercept=st.floats(-1e20, 1e20),
    omitted=st.sampled_from(["cistm", "quality_checksum"]),
)
def test_identity_equals_the_hash_of_the_format_1_json(learning_rate, intercept, omitted):
    content = read_card().model_dump() | {omitted: None, "detector": None}
    content["fusion"]["learning_rate"] = learning_rate
    lines = content["calibration"]["lines"]
    for line in lines.values():
        del line["acquisitions"], line["collection"]
    content["calibration"]["lines"] = {"unknown": lines["dbt"] | {"intercept": intercept}, **lines}
    card = ModelCard.model_validate(content)
    serialized = card.model_dump_json(include=FORMAT_1_FIELDS, exclude_unset=True)
    assert card.identity == f"TomoLens {hashlib.sha256(serialized.encode()).hexdigest()[:8]}"


@pytest.mark.parametrize("section", ["crop", "quality", "fusion", "cistm", "calibration"])
def test_later_field_changes_identity_only_when_it_differs_from_its_default(section):
    card = read_card()
    settings = getattr(card, section)
    assert card.model_copy(update={section: add_field(settings)}).identity == card.identity
    assert card.model_copy(update={section: add_field(settings, added_later=4)}).identity != card.identity


def test_later_calibration_line_field_keeps_identity():
    card = read_card()
    lines = {name: add_field(line) for name, line in card.calibration.lines.items()}
    calibration = card.calibration.model_copy(update={"lines": lines})
    assert card.model_copy(update={"calibration": calibration}).identity == card.identity
