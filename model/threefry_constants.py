"""Threefry-2x32-13: Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3" (SC11)."""

ROUNDS = 13
ROUNDS_PER_KEY = 4
ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA
SEED_BITS = 32
INDEX_BITS = 64
