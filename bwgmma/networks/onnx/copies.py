"""Moving a tensor's elements on the tile, where no view of them will do."""

from bwgmma.graph.buffers import View
from bwgmma.graph.graph import Graph
from bwgmma.networks.onnx.nodes import Refusal
from bwgmma.networks.onnx.values import Tensor


def copy(graph: Graph, x: Tensor, target: View) -> None:
    raise Refusal("its input lies in another order than it needs")
