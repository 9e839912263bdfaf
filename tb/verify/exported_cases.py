"""What `bwgmma vectors` exports: a unit's directed cases and some random ones, with the golden model's results."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from bwgmma.model import dot
from bwgmma.model.config import TILE_M, TILE_N, ConvertConfig, DotConfig, MmaConfig, SoftmaxConfig
from bwgmma.model.formats import FP16, SCALE_BLOCK
from bwgmma.model.matrices import Matrices, pad
from bwgmma.model.profiles import Product
from bwgmma.rtl.export.design import Design
from bwgmma.tb.benches import convert, products, softmax
from bwgmma.tb.benches.dot_edges import directed_dots
from bwgmma.tb.benches.softmax_edges import edge_rows
from bwgmma.tb.sim import operations
from bwgmma.tb.sim.job import OUTPUT_STREAM, Job, as_bytes

ExportedConfig = DotConfig | MmaConfig | SoftmaxConfig | ConvertConfig
Ports = dict[str, np.ndarray]  # The bytes of each port, one row a transfer of its stream.


def cases_of(config: ExportedConfig, design: Design, rng: np.random.Generator, count: int) -> Ports:
    """At least `count` of them are random: dot products, rows of A, rows of scores, or the converter's transfers."""
    if isinstance(config, DotConfig):
        ports = _joined(_dot_cases(config, design, rng, count))
        order = rng.permutation(len(ports["o_d"]))  # So that formats change all the time.
        return {name: rows[order] for name, rows in ports.items()}
    if isinstance(config, MmaConfig):
        return _joined(_array_cases(config, design, rng, count))
    if isinstance(config, SoftmaxConfig):
        return _softmax_cases(config, rng, count)
    return _joined(_converter_cases(config, design, rng, count))


def stream_of(port: str) -> str:
    return port.partition("_")[0]


def _joined(parts: Iterable[Ports]) -> Ports:
    parts = list(parts)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _ports(job: Job, **results: np.ndarray) -> Ports:
    """A job may give one value for all transfers of a port. Here each has its own."""
    inputs = {name: as_bytes(values) for name, values in job.values.items()}
    inputs = {name: np.resize(rows, (job.transfers[stream_of(name)], rows.shape[1])) for name, rows in inputs.items()}
    return inputs | {f"{OUTPUT_STREAM}_{name}": as_bytes(values) for name, values in results.items()}


def _sums(operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
    """As words, one row of the result a transfer."""
    return dot.gemm(operands, c, product).view(product.c.code_dtype).astype("<u4").reshape(-1, c.shape[-1])


def _dot_cases(config: DotConfig, design: Design, rng: np.random.Generator, count: int) -> Iterator[Ports]:
    kinds = products.products_of(config)
    for product in kinds:
        batches = products.dots_for(rng, -(-count // len(kinds)), config, product)
        if product.a == product.b:
            batches.append(products.as_dots(directed_dots(product, product.rule.group)))
        for operands, c in batches:
            values = operations.for_ports(design, operations.dot_ports(config, operands, c, product))
            yield _ports(Job({"i": len(c)}, values), d=_sums(operands, c, product))


def _array_cases(config: MmaConfig, design: Design, rng: np.random.Generator, count: int) -> Iterator[Ports]:
    """Each operation is one group of products, so that no result has to come back as C."""

    def ports(operands: Matrices, c: np.ndarray, product: Product, transposed: bool = False) -> Ports:
        job = operations.gemm_job(config.dot, design, operands, c, product, c.shape[1], transposed)
        return _ports(job, d=_sums(operands, c, product))

    ways = [
        (product, sparse, transposed)
        for product in products.products_of(config.dot)
        for sparse in {False, config.sparse}
        for transposed in {False, config.transpose}
    ]
    for product, sparse, transposed in ways:
        batch = -(-count // (TILE_M * len(ways)))
        operands, c = products.random_tiles(rng, batch, TILE_M, product.rule.group, product, n=TILE_N, sparse=sparse)
        for scaled in _with_each_kind_of_scale(rng, config.dot, operands, product):
            yield ports(scaled, c, product, transposed)
    for product in products.products_of(config.dot):
        if product.a == product.b:
            yield ports(*products.sharing_b(*products.directed_tiles(product, product.rule.group)), product)


def _with_each_kind_of_scale(
    rng: np.random.Generator, config: DotConfig, operands: Matrices, product: Product
) -> list[Matrices]:
    formats = config.scale_formats(product.a)
    if config.has_runs(product.a):
        return [products.with_run_scales(rng, operands, fmt) for fmt in formats]
    return [products.with_scales(rng, operands) if formats else operands]


def _softmax_cases(config: SoftmaxConfig, rng: np.random.Generator, count: int) -> Ports:
    lanes, longest = config.lanes, config.max_transfers * config.lanes
    groups = [
        *softmax.random_rows(rng, count, longest),
        *softmax.directed_rows(),
        *softmax.flat_rows(rng, longest),
        *softmax.one_bit_rows(lanes, longest),
        *softmax.setting_rows(),
        *edge_rows(rng, 100),
    ]
    groups = [each for each in groups if each.scores.shape[1] <= longest]
    job, words = operations.softmax_job(lanes, groups), []
    for each in groups:
        codes = softmax.codes_or_nan(dataclasses.replace(each, scores=pad(each.scores, lanes, fill=-np.inf)), longest)
        words.append(pad(as_bytes(codes.reshape(-1, lanes)), lanes * FP16.code_dtype.itemsize))
    return _ports(job, p=np.concatenate(words), last=job.values["i_last"])


def _converter_cases(config: ConvertConfig, design: Design, rng: np.random.Generator, count: int) -> Iterator[Ports]:
    whole_blocks = -(-count // SCALE_BLOCK) * SCALE_BLOCK
    for x, fields in (
        convert.random_requests(rng, config, whole_blocks),
        convert.refused_requests(rng, config),
        convert.directed_requests(config),
    ):
        job = Job({"i": len(x)}, operations.converter_ports(design, x, **fields))
        yield _ports(job, **convert.expected(config, x, fields))
