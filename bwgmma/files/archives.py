"""Finding an array in an `.npz` or `.safetensors` file, or in the checkpoint of which that file is a shard."""

import re
from dataclasses import dataclass
from pathlib import Path

from bwgmma.checkpoints import naming
from bwgmma.checkpoints.libraries import stated_block_sizes
from bwgmma.files import npy, safetensors
from bwgmma.files.json_objects import read_index, read_object

SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
MAX_PARTS = 8  # Of one array with its scales.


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
        if not (self.is_safetensors and naming.is_weight(self.name) and config.is_file()):
            return []
        return stated_block_sizes(read_object(config, f"{config.name} beside it").get("quantization_config"))


def members(path: Path) -> list[str]:
    return npy.members(path) if path.suffix.lower() == ".npz" else safetensors.File(path).names


def find(path: Path, name: str | None) -> Member:
    own = members(path)
    others, lacks_shards = _shards(path) if path.suffix.lower() == ".safetensors" else ({}, False)
    places = others | dict.fromkeys(own, path)
    found = _only_array(own) if name is None else naming.stored_name(name, places)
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
    for name in names if len(names) <= MAX_PARTS else ():
        if all(other == name or naming.role_of(other, name, names) for other in names):
            return name
    return None


def _shards(path: Path) -> tuple[dict[str, Path], bool]:
    """Where the tensors of this file's checkpoint lie, and whether some may lie in a shard that is not here."""
    for index in sorted(path.parent.glob("*.safetensors.index*.json")):
        files = read_index(index, f"{index.name} beside it")
        if path.name in files.values():
            return {name: path.parent / file for name, file in files.items()}, False
    if not (own := SHARD.fullmatch(path.name)):
        return {}, False
    shards = [
        each for each in path.parent.iterdir() if (x := SHARD.fullmatch(each.name)) and x.groups() == own.groups()
    ]
    return {name: shard for shard in shards for name in members(shard)}, len(shards) < int(own[2])
