"""The tile's jobs: the schedules of GEMM and attention, their compiler, and their data in global memory."""
