"""Driving a design: under cocotb, or from a C++ loop."""
