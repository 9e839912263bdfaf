"""The hardware, in Amaranth, and its export as Verilog."""
