"""Passes that join neighbouring operations. None changes a bit of any result."""

import dataclasses

from bwgmma.graph.buffers import View, new_buffer
from bwgmma.graph.graph import Graph, Maxima, Operation
from bwgmma.graph.jobs import Gemm
from bwgmma.graph.rows import with_sums_in_layers
from bwgmma.model.config import TILE_M
from bwgmma.model.convolution import Convolution
from bwgmma.model.linear import PAIR, Linear
from bwgmma.model.pooling import Pool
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
    operations = _with_image_maxima(graph.operations)
    for number, (before, after) in enumerate(zip(graph.operations, graph.operations[1:], strict=False)):
        job = after.job
        if not (
            isinstance(before.job, Linear) and isinstance(job, Quantization) and _is_same(job.x, before.results[0])
        ):
            continue
        if len(job.x) <= max_rows and not job.group and not (job.norm and job.norm.bias is not None):
            sums_squares = job.norm and job.norm.squared_at_once == PAIR and not before.job.pairing
            view = new_buffer(f"maxima of {before.name}", (2 if sums_squares else 1, len(job.x)), "float32")
            maxima = Maxima(view, job.norm.weight if job.norm else None)
            operations[number : number + 2] = (dataclasses.replace(each, maxima=maxima) for each in (before, after))
    return with_sums_in_layers(dataclasses.replace(graph, operations=operations), max_rows)


def _with_image_maxima(given: list[Operation]) -> list[Operation]:
    """Convolutions and pools find the largest magnitude of a whole image, which may be quantised much later."""
    operations, writers = list(given), dict[View, int]()
    for number, operation in enumerate(given):
        job = operation.job
        if isinstance(job, Convolution | Pool):
            writers[operation.results[0]] = number
        elif isinstance(job, Quantization) and job.is_shared and not job.norm and isinstance(job.x, View):
            if (writer := writers.pop(job.x, None)) is None:
                continue
            view = new_buffer(f"maxima of {given[writer].name}", (1, min(len(job.x), TILE_M)), "float32")
            for each in (writer, number):
                operations[each] = dataclasses.replace(given[each], maxima=Maxima(view, None))
    return operations


def _is_same(array: object, view: View) -> bool:
    return isinstance(array, View) and array == view
