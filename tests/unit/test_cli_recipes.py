"""Recipes and checkpoints' scales on the command line."""

from pathlib import Path

import numpy as np
import pytest

import bwgmma
from bwgmma.api.quantized import RECIPES
from bwgmma.files import safetensors
from bwgmma.model.formats import SCALE_DTYPE
from tests.support.oracles import same_bits


def save(name, arrays):
    with Path(name).open("wb") as file:
        safetensors.write(file, {key: np.asarray(each) for key, each in arrays.items()})


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.fixture
def layer(command, rng):
    """Inputs [M, K], a weight as checkpoints hold it, and a bias."""
    x, w, bias = (rng.standard_normal(shape, np.float32) for shape in ((5, 256), (160, 256), 160))
    np.save("x.npy", x)
    np.save("w.npy", (w := w / 16).T)
    np.savetxt("bias.csv", bias)
    return x, w, bias


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh"])
def test_gemm_quantises_in_a_recipe(command, layer, recipe, activation):
    options = ("--recipe", recipe, "--bias", "bias.csv", "--activation", activation, "--scale", 0.7)
    report = command.json("gemm", "x.npy", "w.npy", "-o", "d.npy", *options)
    assert command.err.count(f"in the recipe {recipe}") == 2
    x, w, bias = layer
    a, b = bwgmma.quantize(x, recipe=recipe), bwgmma.quantize(w.T, recipe=recipe, axis=0)
    same_bits(np.load("d.npy"), bwgmma.gemm(a, b, scale=0.7, bias=bias, activation=activation))
    assert report["accumulation_error"] < 2**-12 < report["relative_error"] < 0.15
    if activation == "relu":
        exact = np.maximum(0.7 * (x.astype(float) @ w.T) + bias, 0)
        assert report["relative_error"] == pytest.approx(distance(np.load("d.npy"), exact))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_what_convert_and_gemm_write_is_the_next_operand(command, layer, recipe, suffix):
    to = "e2m1" if "fp4" in recipe else "e4m3"
    command("convert", "x.npy", "--recipe", recipe, "-o", f"a.{suffix}")
    command("convert", "w.npy", "--recipe", recipe, "--axis", 0, "-o", f"b.{suffix}:w")
    report = command.json("gemm", f"a.{suffix}", f"b.{suffix}", "--to", to, "-o", f"d.{suffix}")
    assert command.err.count("scaled by") == 2 and "warning" not in command.err and report["recipe"] == recipe
    a, b = bwgmma.quantize(layer[0], recipe=recipe), bwgmma.quantize(layer[1].T, recipe=recipe, axis=0)
    wanted = bwgmma.gemm(a, b, to=to).dequantize()
    command("convert", f"d.{suffix}", "--to", "fp32", "-o", "back.npy")
    same_bits(np.load("back.npy"), wanted)
    assert report["relative_error"] == pytest.approx(distance(wanted, a.dequantize() @ b.dequantize()), rel=1e-3)


@pytest.mark.parametrize("recipe", ["tensor", "rowwise", "block128"])
def test_scales_in_files_of_their_own(command, layer, recipe):
    command("convert", "x.npy", "--recipe", recipe, "-o", "a.npy", "--scales", "sa.csv")
    command("convert", "w.npy", "--recipe", recipe, "--axis", 0, "-o", "b.npy", "--scales", "sb.npy")
    options = (
        "--a-scales",
        "sa.csv",
        "--b-scales",
        "sb.npy",
        "--to",
        "e5m2",
        "--to-scales",
        "sd.npy",
        "--a-format",
        "e4m3",
        "--b-format",
        "e4m3",
    )
    report = command.json("gemm", "a.npy", "b.npy", *options, "-o", "d.npy")
    d = np.load("d.npy").view(bwgmma.convert(0.0, "e5m2").dtype).astype(float)
    d *= np.repeat(np.atleast_2d(np.load("sd.npy")), 128 if recipe == "block128" else 1, 1)[:, :160]
    assert report["recipe"] == recipe and distance(d, layer[0] @ layer[1].T) < 0.08


def test_files_of_powers_of_two_are_mx_scales_where_they_can_be(command, layer, rng):
    a, b, c = bwgmma.convert(layer[0]), bwgmma.convert(layer[1].T), layer[2] * 1000
    np.savez("m.npz", a=a.view(np.uint8), b=b.view(np.uint8), c=c)
    for blocks, option, dtype in (
        (8, (), SCALE_DTYPE),
        (1, (), SCALE_DTYPE),
        (1, ("--recipe", "rowwise"), "f4"),
        (2, (), "f4"),
    ):
        sa, sb = (np.ldexp(1.0, rng.integers(-3, 3, shape)) for shape in ((5, blocks), (blocks, 160)))
        np.savez("s.npz", a=sa, b=sb)
        scales = ("--a-scales", "s.npz:a", "--b-scales", "s.npz:b")
        command(
            "gemm",
            "m.npz:a",
            "m.npz:b",
            "-c",
            "m.npz:c",
            *scales,
            *option,
            "--a-format",
            "e4m3",
            "--b-format",
            "e4m3",
            "-o",
            "d.npy",
        )
        same_bits(np.load("d.npy"), bwgmma.gemm(a, b, c, a_scales=sa.astype(dtype), b_scales=sb.astype(dtype)))


CHECKPOINTS = {
    "tensor": lambda w: {"weight": w.codes, "weight_scale": np.float32(w.scale)},
    "rowwise": lambda w: {"weight": w.codes, "weight_scale": w.scales[:, 0]},
    "block128": lambda w: {"weight": w.codes, "weight_scale_inv": w.scales},
    "mxfp8": lambda w: {"weight": w.codes, "weight_scale": w.scales.view(np.uint8)},
    "mxfp4": lambda w: {"weight": bwgmma.pack(w.codes), "weight_scale": w.scales.view(np.uint8)},
    "nvfp4": lambda w: {
        "weight": bwgmma.pack(w.codes),
        "weight_scale": w.scales,
        "weight_scale_2": np.float32(w.scale),
    },
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_checkpoints_scales_are_used(command, layer, recipe):
    x, w, _ = layer
    stored = bwgmma.quantize(w, recipe=recipe, block=(128, 128) if recipe == "block128" else None)
    save("m.safetensors", {f"up.{name}": each for name, each in CHECKPOINTS[recipe](stored).items()} | {"other": x})
    report = command.json("gemm", "x.npy", "m.safetensors:up.weight", "--b-transposed", "-o", "d.npy")
    assert "scaled by up.weight_scale" in command.err and "warning" not in command.err
    same_bits(np.load("d.npy"), bwgmma.gemm(bwgmma.quantize(x, recipe=recipe), stored.T))
    assert report["relative_error"] == pytest.approx(distance(np.load("d.npy"), x @ stored.dequantize().T), rel=1e-3)
    np.save("xt.npy", x.T)
    command("gemm", "m.safetensors:up.weight", "xt.npy", "-o", "d.npy")
    assert distance(np.load("d.npy"), w @ x.T) < 0.2
    command.refuses("gemm", "x.npy", "m.safetensors:up.weight", "-o", "e.npy", because="--b-transposed")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gemm x.npy x.npy -o d.npy", "--b-transposed"),
        ("gemm x.npy w.npy -o d.npy --to e4m3", "the result has scales"),
        ("gemm x.npy w.npy -o d.npy --to e4m3 --to-scales d.npy", "would both go there"),
        ("gemm x.npy w.npy -o d.npy --to-scales s.npy", "needs --to"),
        ("gemm x.npy w.npy -o d.npz --to e4m3 --to-recipe mxfp4", "must be one of tensor"),
        ("gemm x.npy w.npy -o d.npy --bias x.npy", "bias must have the shape (160,)"),
        ("gemm x.npy w.npy -o bias.csv --bias bias.csv", "an input of another kind"),
        ("gemm x.npy w.npy -o d.npy --a-scales x.npy", "one number or (5, 1) or (5, 2)"),
        ("convert x.npy -o y.npy --recipe rowwise", "the result has scales"),
        ("convert x.npy -o y.npy --recipe nvfp4 --scales s.npy", "nvfp4 has two scales"),
        ("convert x.npy -o y.npz --recipe rowwise --scale 2", "--recipe takes none of"),
        ("convert x.npy -o y.npz --recipe rowwise --to bf16", "under rowwise"),
        ("convert x.npy -o y.npz --block 128x128", "need --recipe"),
    ],
)
def test_bad_input_gets_one_sentence_and_no_file(command, layer, words, cause):
    command.refuses(*words.split(), because=cause)
