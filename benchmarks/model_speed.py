"""The golden model's speed, beside its scalar reference and its peers, on one core unless it says otherwise."""

import importlib
import importlib.util
import itertools
import math
import os
import sysconfig
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import gfloat
import numpy as np
from gfloat.formats import format_info_ocp_e4m3
from threadpoolctl import threadpool_limits

import bwgmma
from benchmarks import language
from benchmarks.common import normal, seconds, table
from bwgmma.model.dot import scalar
from bwgmma.model.formats import BF16, E4M3, E5M2, FP16, FP32, INT32, OPERAND_FORMATS, Format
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
            os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # mmasim compiles a file with pip's ninja.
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


def _cpu_seconds(*works: Callable[[], object], repeats: int) -> list[float]:
    """The shortest run of each. They take turns, so that a busy machine slows them alike."""
    rounds = [[timeit.timeit(work, timer=time.process_time, number=1) for work in works] for _ in range(repeats)]
    return np.min(rounds, axis=0).tolist()


def _show_times(rows: Iterable[tuple[str, str, Callable[[], object], Callable[[], object]]], repeats: int) -> None:
    def row(name: str, peer: str, *works: Callable[[], object]) -> tuple[str, ...]:
        ours, theirs = _cpu_seconds(*works, repeats=repeats)
        return name, f"{ours * 1e3:,.1f}", peer, f"{theirs * 1e3:,.1f}", f"{ours / theirs:.1f}"

    with threadpool_limits(1):
        table(("Under `exact`", "ms", "Peer", "ms", "Times as long"), itertools.starmap(row, rows))


def _float32_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = (q * q.shape[-1] ** -0.5) @ k.T
    scores -= scores.max(axis=1, keepdims=True)
    weights = np.exp(scores, out=scores)
    return weights @ v / weights.sum(axis=1, keepdims=True)


def against_float32() -> None:
    rng, rows = np.random.default_rng(0), []
    x, y = rng.standard_normal((2, 512, 512), np.float32)
    for fmt in (E4M3, E5M2, BF16, FP16):
        ours = partial(bwgmma.gemm, x.astype(fmt.dtype), y.astype(fmt.dtype), backend=ONE_CORE)
        rows.append((f"512 cubed in {fmt.name.upper()}", "numpy's float32 matmul", ours, partial(np.matmul, x, y)))
    heads = rng.standard_normal((3, 1024, 64), np.float32)
    ours = partial(bwgmma.attention, *bwgmma.convert(heads), backend=ONE_CORE)
    rows.append(("Attention, 1,024 x 1,024 x 64", "float32 numpy", ours, partial(_float32_attention, *heads)))
    _show_times(rows, 15)


def language_model() -> None:
    """Needs torch and transformers."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    torch.set_num_threads(1)
    reference = transformers.AutoModelForCausalLM.from_pretrained(language.NAME, dtype=torch.float32)
    ids = language.tokens()[:512]
    ours = partial(bwgmma.load_model(language.NAME).logits, ids, ONE_CORE)
    with torch.no_grad():
        _show_times(
            [("SmolLM2's logits for 512 tokens", "torch in FP32", ours, partial(reference, torch.tensor([ids])))], 3
        )


def run() -> None:
    with threadpool_limits(1):
        names = ["x".join(map(str, shape[1:])) + (f", batch of {shape[0]}" if shape[0] > 1 else "") for shape in SHAPES]
        print("Profile exact: ns an operation, G MAC/s, and speed-up over the scalar reference.\n")
        table(("Format", *names), _by_format())
        print()
        table(("512 cubed in E4M3", "M a second", "Peer", "M a second", "Ratio"), _against_peers())
    print()
    against_float32()
    a = normal(4096, 4096)
    tracemalloc.start()
    taken = seconds(lambda: bwgmma.gemm(a, a, backend=bwgmma.Model(progress=False)), 1)
    extra = tracemalloc.get_traced_memory()[1] - 4 * a.size
    tracemalloc.stop()
    print(
        f"\n4,096 cubed, all cores: {4096**3 / taken / 1e9:.1f} G MAC/s, and {extra / 2**20:.0f} MiB beyond the arrays"
    )
