"""What an export gives. This module loads no Amaranth, so that a cached design is quick to use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Design:
    """A unit as Verilog, with what a simulator or a synthesis run must know of it."""

    top: str
    text: str
    inputs: dict[str, int]  # Port widths, `clk` and `rst` aside.
    outputs: dict[str, int]
    ram_modules: list[str]
    ram_bits: int
    latency: int = 0  # As its header states.
    foreign: bool = False  # It holds RTL that we did not generate, which may have X values and delays.
