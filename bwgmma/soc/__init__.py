"""The tile in a SoC: a LiteX SoC with DDR3 and its simulation, and in `cores` a top level for two small CPUs."""

from bwgmma import litex as litex  # If LiteX is missing, this names the extra that has it.
