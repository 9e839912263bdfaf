"""From Amaranth blocks to the Verilog that users get."""
