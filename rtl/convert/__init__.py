"""The converter: scaling, rounding, random bits and MX blocks."""
