"""The GPUs' rules against mmasim, on what the recordings hardly hold: a C, subnormals, zeros and special values."""

import importlib
import os
import sysconfig

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import FORMATS, Specials
from bwgmma.model.profiles import Product
from bwgmma.model.rounding import decode
from bwgmma.pytorch import to_numpy, to_torch
from bwgmma.tb.benches import dot_cases
from tests.support.oracles import same_bits

PTX_NAMES = {"fp16": "f16", "fp32": "f32"}
H100 = [
    *((a, b, c) for a in ("e4m3", "e5m2") for b in ("e4m3", "e5m2") for c in ("fp32", "fp16")),
    *[("fp16", "fp16", "fp32"), ("fp16", "fp16", "fp16"), ("bf16", "bf16", "fp32"), ("tf32", "tf32", "fp32")],
]


@pytest.fixture(scope="module")
def vendors(tmp_path_factory):
    """Loading them compiles a file, with the ninja that pip put beside Python."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("mmasim")))
        return [importlib.import_module(f"mmasim.{name}") for name in ("nv_ptx", "amd")]


def kinds_of(values, fmt):
    size = np.abs(values)
    tests = {"zero": size == 0, "subnormal": (size > 0) & (size < 2.0**fmt.min_exponent), "nan": np.isnan(size)}
    tests |= {"normal": (size >= 2.0**fmt.min_exponent) & np.isfinite(size), "inf": np.isinf(size)}
    return {name for name, found in tests.items() if found.any()}


def compare(rng, operation, profile, *names, instructions=1):
    product = Product.of(profile, *(FORMATS[name] for name in names))
    a, b, c = dot_cases.random_cases(rng, 4000, product, instructions * operation.k)
    for codes, fmt in ((a, product.a), (b, product.b), (c.view(product.c.code_dtype), product.c)):
        assert len(kinds_of(decode(codes, fmt), fmt)) == 4 + (fmt.specials is Specials.IEEE)
    a, b, wanted = a.view(product.a.dtype), b.view(product.b.dtype), c
    for x, y in zip(np.hsplit(a, instructions), np.hsplit(b, instructions), strict=True):
        wanted = to_numpy(operation.dpa(*map(to_torch, (x, y, wanted))))
    got = bwgmma.dot(a, b, c, profile=profile, a_format=product.a.name, b_format=product.b.name)
    assert len(kinds_of(decode(got.view(product.c.code_dtype), product.c), product.c)) == 5
    return got, wanted


@pytest.mark.parametrize("instructions", [1, 3])
@pytest.mark.parametrize(("a", "b", "c"), H100)
def test_h100_is_hoppers_wgmma_in_every_format(rng, vendors, a, b, c, instructions):
    k = 32 // FORMATS[a].dtype.itemsize
    operation = vendors[0].WGMMA("Hopper", ".".join([f"m64n8k{k}", *(PTX_NAMES.get(x, x) for x in (c, a, b))]))
    same_bits(*compare(rng, operation, "h100", a, b, c, instructions=instructions))


@pytest.mark.parametrize(
    ("profile", "fmt", "make"),
    [
        ("volta", "fp16", lambda nv, amd: nv.MMA("Volta", "m8n8k4.f32.f16.f16.f32")),
        ("ampere", "bf16", lambda nv, amd: nv.MMA("Ampere", "m16n8k16.f32.bf16.bf16.f32")),
        ("ada_fp8", "e5m2", lambda nv, amd: nv.MMA("Ada Lovelace", "m16n8k32.f32.e5m2.e5m2.f32")),
        ("hopper", "bf16", lambda nv, amd: nv.WGMMA("Hopper", "m64n8k16.f32.bf16.bf16")),
        ("hopper_fp8", "e4m3", lambda nv, amd: nv.WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3")),
        ("blackwell_fp8", "e5m2", lambda nv, amd: nv.TCGen05MMA("Blackwell", "m64n8k32.kind::f8f6f4.f32.e5m2.e5m2")),
        ("cdna3", "bf16", lambda nv, amd: amd.MFMA("CDNA3", "f32_32x32x8_bf16")),
        ("cdna3", "e4m3fnuz", lambda nv, amd: amd.MFMA("CDNA3", "f32_32x32x16_fp8_fp8")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rule_is_its_instruction_but_for_the_bits_of_a_nan(rng, vendors, profile, fmt, make):
    results = compare(rng, make(*vendors), profile, fmt, fmt, "fp32")
    same_bits(*(np.where(np.isnan(each), np.float32("nan"), each) for each in results))
