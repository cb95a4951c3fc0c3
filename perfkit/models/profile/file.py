"""Read a JSON file that names its format and version."""

import json
from pathlib import Path
from typing import TypeVar

import pydantic

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


def read_saved(path: Path, model: type[_Model]) -> _Model:
    """`model` has the fields `format` and `version`, whose defaults are what the file must say."""
    name, version = (model.model_fields[field].default for field in ("format", "version"))
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not JSON: {error}. Save it again.") from None
    if not isinstance(content, dict) or content.get("format") != name:
        raise ValueError(f'{path} is not a {name.replace("-", " ")}: it lacks "format": "{name}".')
    if (found := content.get("version")) not in (version, str(version)):
        raise ValueError(
            f"{path} has format version {found!r}, and this perfkit reads {version}. Upgrade it."
        )
    try:
        return model.model_validate(content)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise ValueError(f"{path} is damaged at {place}: {problem['msg']}.") from None
