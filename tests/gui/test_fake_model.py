"""The GUI tests' fake model has the interface of a real one."""

import inspect

import pytest

from support.fake_model import FakeModel
from tomolens.models.interfaces import LesionModel


@pytest.mark.parametrize("name", [name for name in dir(LesionModel) if not name.startswith("_")])
def test_fake_model_implements_lesion_model(name):
    assert hasattr(FakeModel(), name)
    if inspect.isfunction(declared := getattr(LesionModel, name)):
        implemented = getattr(FakeModel, name)
        assert list(inspect.signature(implemented).parameters) == list(inspect.signature(declared).parameters)
