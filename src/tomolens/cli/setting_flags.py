"""Command-line flags generated from the fields of `TrainingSettings`."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tomolens.workflows.training.settings import TrainingSettings

_DEST_PREFIX = "setting:"


def add_setting_flags(parser: ArgumentParser) -> None:
    """Add a flag for each setting: `--seed` for a top-level field, `--fusion-epochs` for a nested field."""
    general_group = parser.add_argument_group(
        "settings", "Each flag overrides the preset or the saved settings."
    )
    for name, field in TrainingSettings.model_fields.items():
        if isinstance(field.default, BaseModel):
            group = parser.add_argument_group(f"{name} settings")
            for nested_name, nested_field in type(field.default).model_fields.items():
                _add_flag(group, f"{name}.{nested_name}", nested_field)
        else:
            _add_flag(general_group, name, field)


def get_explicit_settings(arguments: Namespace) -> dict[str, Any]:
    """Return the settings specified on the command line, as text that `TrainingSettings` validates."""
    return {
        name.removeprefix(_DEST_PREFIX): value
        for name, value in vars(arguments).items()
        if name.startswith(_DEST_PREFIX)
    }


def _add_flag(group: Any, name: str, field: FieldInfo) -> None:
    options: dict[str, Any] = {"metavar": "VALUE"}
    if field.annotation is bool:
        options = {"action": BooleanOptionalAction}
    elif get_origin(field.annotation) is Literal:
        options = {"choices": get_args(field.annotation)}
    elif get_origin(field.annotation) is tuple:
        options["nargs"] = "*"
    elif type(None) in get_args(field.annotation):
        options = {"metavar": "VALUE|none", "type": lambda text: None if text == "none" else text}
    flag = "--" + name.lower().replace(".", "-").replace("_", "-")
    group.add_argument(flag, dest=_DEST_PREFIX + name, default=SUPPRESS, help=field.description, **options)
