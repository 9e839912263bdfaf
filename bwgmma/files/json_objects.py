"""JSON files that hold one object, such as a checkpoint's configuration and its index."""

import json
from pathlib import Path
from typing import Any

MAX_DEPTH = 100  # So that a message can show any value within Python's limit on recursion.


def read_object(path: Path, name: str) -> dict[str, Any]:
    """`name` is what errors call the file."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{name} is not a JSON object")
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        values = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        level = [each for each in values if isinstance(each, dict | list)]
    if level:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep")
    return content


def read_index(path: Path, name: str) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    shards = read_object(path, name).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(x, str) and Path(x).name == x for x in shards.values()):
        raise ValueError(f"{name} needs a weight_map that names files beside it")
    return shards
