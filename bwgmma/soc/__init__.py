"""The tile in a SoC: a LiteX SoC with DDR3 and its simulation, and in `cores` a top level for two small CPUs."""
