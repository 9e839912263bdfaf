"""What a design costs in a cell library: area, timing and energy."""
