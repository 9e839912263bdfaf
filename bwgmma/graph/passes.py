"""Passes that join neighbouring operations. None changes a bit of any result."""

import dataclasses

from bwgmma.graph.buffers import View, new_buffer
from bwgmma.graph.graph import Graph, Maxima, Operation
from bwgmma.graph.jobs import Gemm
from bwgmma.model.linear import Linear
from bwgmma.model.quantization import Quantization


def fuse_products(graph: Graph) -> Graph:
    """A product whose sums go only to the next layer becomes part of it, so that the sums never leave TMEM."""
    last_uses, operations = graph.last_uses(), list[Operation]()
    for number, operation in enumerate(graph.operations):
        product, layer = operations[-1].job if operations else None, operation.job
        if isinstance(product, Gemm) and product.fits_a_layer and isinstance(layer, Linear):
            [sums] = operations[-1].results
            if _is_same(layer.source, sums.rows()) and last_uses.get(sums.buffer) == number:
                fused = dataclasses.replace(layer, source=product.operands, product=product.product)
                operation = dataclasses.replace(operation, job=fused, useful=operations.pop().useful)
        operations.append(operation)
    return dataclasses.replace(graph, operations=operations)


def fuse_maxima(graph: Graph, max_rows: int) -> Graph:
    """A layer finds its rows' maxima in the shadow of its products, which saves the quantisation behind it a sweep."""
    operations = list(graph.operations)
    for number, (before, after) in enumerate(zip(graph.operations, graph.operations[1:], strict=False)):
        job = after.job
        if not (
            isinstance(before.job, Linear) and isinstance(job, Quantization) and _is_same(job.x, before.results[0])
        ):
            continue
        if len(job.x) <= max_rows and not job.group and not (job.norm and job.norm.bias is not None):
            view = new_buffer(f"maxima of {before.name}", (1, len(job.x)), "float32")
            maxima = Maxima(view, job.norm.weight if job.norm else None)
            operations[number : number + 2] = (dataclasses.replace(each, maxima=maxima) for each in (before, after))
    return dataclasses.replace(graph, operations=operations)


def _is_same(array: object, view: View) -> bool:
    return isinstance(array, View) and array == view
