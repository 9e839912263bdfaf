"""Finding an array in an `.npz` or `.safetensors` file, or in the checkpoint of which that file is a shard."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bwgmma import checkpoints
from bwgmma.files import npy, safetensors

SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
MOST_PARTS = 8  # Of one array with its scales.


@dataclass(frozen=True)
class Member:
    name: str
    places: dict[str, Path]  # The file of each array in the archive or the checkpoint.
    lacks_shards: bool = False  # Whose contents no index lists.

    @property
    def path(self) -> Path:
        return self.places[self.name]

    @property
    def is_safetensors(self) -> bool:
        return self.path.suffix.lower() == ".safetensors"

    def metadata(self) -> dict[str, str]:
        return safetensors.File(self.path).metadata if self.is_safetensors else {}

    def block_sizes(self) -> list[int]:
        """Those that the checkpoint's configuration states."""
        config = self.path.with_name("config.json")
        if not (self.is_safetensors and checkpoints.is_weight(self.name) and config.is_file()):
            return []
        return checkpoints.stated_block_sizes(_json_object(config).get("quantization_config"))


def members(path: Path) -> list[str]:
    return npy.members(path) if path.suffix.lower() == ".npz" else safetensors.File(path).names


def find(path: Path, name: str | None) -> Member:
    own = members(path)
    others, lacks_shards = _shards(path) if path.suffix.lower() == ".safetensors" else ({}, False)
    places = others | dict.fromkeys(own, path)
    found = _only_array(own) if name is None else checkpoints.stored_name(name, places)
    if found is not None:
        return Member(found, places, lacks_shards)
    listed = ", ".join(own[:8]) + (f" and {len(own) - 8} more" if len(own) > 8 else "")
    if not own:
        raise ValueError("it holds no arrays")
    if name is None:
        raise ValueError(f"it holds {len(own)} arrays, so name one as FILE:NAME ({listed})")
    raise ValueError(f"it has no array {name!r}, only {listed}")


def _only_array(names: list[str]) -> str | None:
    """One array with its scales counts as one."""
    for name in names if len(names) <= MOST_PARTS else ():
        if all(other == name or checkpoints.role_of(other, name, names) for other in names):
            return name
    return None


def _shards(path: Path) -> tuple[dict[str, Path], bool]:
    """Where the tensors of this file's checkpoint lie, and whether some may lie in a shard that is not here."""
    for index in sorted(path.parent.glob("*.safetensors.index*.json")):
        files = _json_object(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(x, str) and Path(x).name == x for x in files.values()):
            raise ValueError(f"{index.name} needs a weight_map that names files beside it")
        if path.name in files.values():
            return {name: path.parent / file for name, file in files.items()}, False
    if not (own := SHARD.fullmatch(path.name)):
        return {}, False
    shards = [
        each for each in path.parent.iterdir() if (x := SHARD.fullmatch(each.name)) and x.groups() == own.groups()
    ]
    return {name: shard for shard in shards for name in members(shard)}, len(shards) < int(own[2])


def _json_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ValueError(f"{path.name} beside it is not a JSON object")
    return found
