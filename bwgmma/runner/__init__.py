"""Compiling RISC-V kernels, and running them on an emulated CPU beside the tile."""
