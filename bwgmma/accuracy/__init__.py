"""Results in float64, and how far ours are from them."""
