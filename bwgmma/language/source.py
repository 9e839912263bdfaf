"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

from bwgmma.tb.errors import ToolError

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
DEEPEST_JSON = 100  # So that a message can show any value within Python's limit on recursion.


def extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ToolError(f"{purpose} needs {error.name}: pip install 'bwgmma[language]'") from None


class Source:
    """A folder wins over a model of the same name. The hub's files are fetched only when they are asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"a model is named by a string or a path, not {name_or_folder!r}")
        self.name = os.fspath(name_or_folder)
        self._is_local = os.path.isdir(self.name)
        could_be_on_hub = isinstance(name_or_folder, str) and HUB_NAME.fullmatch(self.name)
        if not self._is_local and (os.path.exists(self.name) or not could_be_on_hub):
            raise ValueError(f"{self.name!r} is not a folder")

    def find(self, file: str) -> Path | None:
        if self._is_local:
            return path if (path := Path(self.name, file)).is_file() else None
        hub = extra("huggingface_hub", f"{self.name} is not a folder, and fetching a model by name")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except hub.errors.EntryNotFoundError:
            return None
        except (hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"{self.name} is not a folder, and the hub does not give its {file}: {reason}") from None

    def path(self, file: str) -> Path:
        if path := self.find(file):
            return path
        if self._is_local:
            raise ValueError(f"{self.name} has no {file}")
        raise ValueError(f"{self.name} is not a folder, and the hub has no {file} for it or cannot be reached")

    def json(self, file: str, *, needed: bool = True) -> dict[str, Any]:
        path = self.path(file) if needed else self.find(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} of {self.name} is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{file} of {self.name} is not a JSON object")
        if _depth(content) > DEEPEST_JSON:
            raise ValueError(f"{file} of {self.name} is nested more than {DEEPEST_JSON} deep")
        return content


def _depth(content: object) -> int:
    depth, level = 0, [content]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth, level = depth + 1, [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth
