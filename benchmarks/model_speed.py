"""The model's speed, beside its scalar reference and its peers, on one core unless it says otherwise."""

import importlib
import importlib.util
import math
import tracemalloc
from collections.abc import Iterator

import gfloat
import numpy as np
from gfloat.formats import format_info_ocp_e4m3
from threadpoolctl import threadpool_limits

import bwgmma
from benchmarks.common import normal, seconds, table
from bwgmma.model.dot import scalar
from bwgmma.model.formats import FP32, INT32, OPERAND_FORMATS, Format
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product

ONE_CORE = bwgmma.Model(threads=1, progress=False)
SHAPES = ((1, 16, 16, 32), (1, 32, 32, 16), (1, 16, 16, 128), (1, 16, 16, 4), (256, 16, 16, 32), (1, 512, 512, 512))
MMASIM = {
    "hopper_fp8": ("WGMMA", "Hopper", "m64n256k32.f32.e4m3.e4m3"),
    "blackwell_fp8": ("TCGen05MMA", "Blackwell", "m64n256k32.kind::f8f6f4.f32.e4m3.e4m3"),
}


def _operand(fmt: Format, *shape: int) -> np.ndarray:
    values = np.random.default_rng(len(shape)).standard_normal(shape)
    return (np.abs(values * 20) if fmt.is_integer else values).astype(fmt.dtype)


def _by_format() -> Iterator[tuple[str, ...]]:
    for fmt in OPERAND_FORMATS:
        product = Product.of("exact", fmt, fmt, INT32 if fmt.is_integer else FP32)
        a, b = (_operand(fmt, 1, *shape).view(fmt.code_dtype) for shape in ((8, 32), (32, 8)))
        slow = seconds(
            lambda a=a, b=b, product=product: scalar.gemm(Matrices(a, b), np.zeros((1, 8, 8), product.c.dtype), product)
        ) / (8 * 8 * 32)
        cells = []
        for batch, m, n, k in SHAPES:
            a, b, macs = _operand(fmt, batch, m, k), _operand(fmt, batch, k, n), batch * m * n * k
            options = {"a_format": fmt.name, "b_format": fmt.name, "backend": ONE_CORE}
            taken = seconds(lambda a=a, b=b, options=options: bwgmma.gemm(a, b, **options), 1 if macs > 1e8 else 5)
            cells.append(f"{taken / batch * 1e9:,.0f} ns, {macs / taken / 1e9:.3f} G, {slow * macs / taken:,.0f}x")
        yield fmt.name, *cells


def _against_peers() -> Iterator[tuple[str, ...]]:
    def row(name: str, ours: float, peer: str, theirs: float) -> tuple[str, ...]:
        return name, f"{ours / 1e6:,.0f}", peer, f"{theirs / 1e6:,.1f}", f"{ours / theirs:.3g}"

    a, macs = normal(512, 512), 512**3
    wide = a.astype(np.float32)
    ours = {
        name: macs / seconds(lambda name=name: bwgmma.gemm(a, a, profile=name, backend=ONE_CORE))
        for name in ("exact", *MMASIM)
    }
    yield row("`exact`", ours["exact"], "numpy float32 matmul", macs / seconds(lambda: wide @ wide, 9))
    for name, (kind, *arguments) in MMASIM.items():
        theirs = math.nan
        if importlib.util.find_spec("mmasim"):
            torch, adapter = importlib.import_module("torch"), importlib.import_module("bwgmma.pytorch")
            torch.set_num_threads(1)
            operation = getattr(importlib.import_module("mmasim.nv_ptx"), kind)(*arguments)
            tiles = adapter.to_torch(a[:64, :32]), adapter.to_torch(a[:32, :256]), torch.zeros(64, 256)
            theirs = 64 * 256 * 32 / seconds(lambda operation=operation, tiles=tiles: operation(*tiles), 9)
        yield row(f"`{name}`", ours[name], "mmasim, if installed", theirs)
    x, random = wide.repeat(8), np.random.default_rng(0).integers(0, 2**32, 8 * wide.size, np.uint32)
    mode, bits = gfloat.RoundMode.StochasticFastest, (random >> 12).astype(np.int32)
    taken = seconds(
        lambda: gfloat.encode_ndarray(
            format_info_ocp_e4m3, gfloat.round_ndarray(format_info_ocp_e4m3, x, mode, True, bits, 20)
        )
    )
    rounding_only = seconds(lambda: gfloat.round_ndarray(format_info_ocp_e4m3, x, mode, True, bits, 20))
    rate = x.size / seconds(lambda: bwgmma.convert(x, rounding="stochastic", random=random, backend=ONE_CORE))
    yield row("stochastic conversion", rate, "gfloat, to codes", x.size / taken)
    yield row("stochastic conversion", rate, "gfloat, rounding only", x.size / rounding_only)


def run() -> None:
    with threadpool_limits(1):
        names = ["x".join(map(str, shape[1:])) + (f", batch of {shape[0]}" if shape[0] > 1 else "") for shape in SHAPES]
        print("Profile exact: ns an operation, G MAC/s, and speed-up over the scalar reference.\n")
        table(("Format", *names), _by_format())
        print()
        table(("512 cubed in E4M3", "M a second", "Peer", "M a second", "Ratio"), _against_peers())
    a = normal(4096, 4096)
    tracemalloc.start()
    taken = seconds(lambda: bwgmma.gemm(a, a, backend=bwgmma.Model(progress=False)), 1)
    extra = tracemalloc.get_traced_memory()[1] - 4 * a.size
    tracemalloc.stop()
    print(
        f"\n4,096 cubed, all cores: {4096**3 / taken / 1e9:.1f} G MAC/s, and {extra / 2**20:.0f} MiB beyond the arrays"
    )
