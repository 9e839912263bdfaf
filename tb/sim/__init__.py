"""Driving a design: under cocotb, or from a C++ loop."""

CYCLE_NS = 10  # In every simulation. Cycle 0 is the first reset, and the rising edge is in the middle of a cycle.
