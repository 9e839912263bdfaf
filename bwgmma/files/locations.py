"""`FILE` and `FILE:NAME`."""

from pathlib import Path

CONTAINERS = (".npz", ".safetensors")
TABLES = (".csv", ".tsv", ".txt")
SUFFIXES = (".npy", *CONTAINERS, *TABLES)


def locate(location: str) -> tuple[Path, str | None]:
    """The file, and the array's name if one is given."""
    for suffix in CONTAINERS:
        end = location.lower().rfind(f"{suffix}:") + len(suffix)
        if end >= len(suffix) and not Path(location).is_file():
            return Path(location[:end]), location[end + 1 :]
    path = Path(location)
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{location} is not a {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]} file")
    return path, None
