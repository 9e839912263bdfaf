"""Programs for the tile: GEMM and attention of any size, and the scheduler that orders them."""
