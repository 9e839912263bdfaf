"""Building and running simulators, cocotb drivers and benches."""
