"""The vector engine: from TMEM to TMEM through the vector unit, the converter, or both."""

from bwgmma.rtl.tile.engines.vector.engine import VectorEngine

__all__ = ["VectorEngine"]
