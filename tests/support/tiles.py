"""The three tiles that the tests build."""

import dataclasses

from bwgmma import PRESETS, TileConfig
from bwgmma.tb.benches.tile import SMALL

DEFAULT = TileConfig()
EVERYTHING = dataclasses.replace(PRESETS["everything"], dot_units=4, lanes=2, tmem_kib=16, smem_kib=8)

__all__ = ["DEFAULT", "EVERYTHING", "SMALL"]
