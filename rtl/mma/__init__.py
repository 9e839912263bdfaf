"""The BWGMMA array."""

from bwgmma.rtl.mma.unit import Mma as Mma
