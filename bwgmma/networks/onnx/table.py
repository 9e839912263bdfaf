"""The operators that a network may have. `make docs` lists them in docs/reference/networks.md."""

from bwgmma.networks.onnx.builder import Operator

OPERATORS: dict[str, Operator] = {
    # Products and attention
    # Convolutions and pools
    # Norms
    # Arithmetic, activations and means
    # Moving elements
    # Masks
}
