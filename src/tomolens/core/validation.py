"""Schema validation of JSON files, with one-sentence error messages."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from tomolens.core.errors import TomoLensError

Schema = TypeVar("Schema", bound=BaseModel)

_MAX_LOCATION_LENGTH = 80


def format_validation_error(error: ValidationError) -> str:
    details = error.errors(include_url=False)[0]
    cause = details["msg"].removeprefix("Value error, ")
    # A key comes from the file, so it may have any length and contain control characters.
    location = repr(".".join(map(str, details["loc"]))[:_MAX_LOCATION_LENGTH])[1:-1]
    return f"{location}: {cause}" if location else cause


def read_json(schema: type[Schema], path: Path) -> Schema:
    try:
        return schema.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        raise TomoLensError(f"{path} is not valid ({format_validation_error(error)}).") from error
    except UnicodeDecodeError as error:
        raise TomoLensError(f"{path} is not UTF-8. Save the JSON file with that encoding.") from error
    except OSError as error:
        raise TomoLensError(f"{path} cannot be read: {error.strerror}.") from error
