"""The engines, which carry out instructions side by side. Each file also makes its engine's commands."""

from bwgmma.rtl.tile.engines.array import ArrayEngine
from bwgmma.rtl.tile.engines.copies import LoadEngine, StoreEngine
from bwgmma.rtl.tile.engines.engine import Engine
from bwgmma.rtl.tile.engines.scalar import ScalarEngine
from bwgmma.rtl.tile.engines.softmax import SoftmaxEngine
from bwgmma.rtl.tile.engines.vector import VectorEngine

ENGINE_TYPES: dict[str, type[Engine]] = {
    "array": ArrayEngine,
    "load": LoadEngine,
    "store": StoreEngine,
    "softmax": SoftmaxEngine,
    "vector": VectorEngine,
    "scalar": ScalarEngine,
}
