"""No command computes on codes without their scales, or guesses the format of bytes."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import bwgmma
from bwgmma import files
from bwgmma.api.quantized import RECIPES
from bwgmma.model.formats import BF16, E2M1, E4M3, SCALE_DTYPE
from tests.support import specimens
from tests.support.oracles import same_bits
from tests.support.paths import STORED

N, K = 40, 192
RELEASED = STORED / "released_files"


def save(name, arrays, metadata=None):
    safetensors.numpy.save_file({key: np.array(each, order="C") for key, each in arrays.items()}, name, metadata)


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def spread(scales, height, width):
    return scales.astype(float).repeat(height, 0).repeat(width, 1)[:N, :K]


def swizzled(scales):
    """cuBLAS's layout: in each piece of 128 x 4, the scale (r, c) is at 16 (r % 32) + 4 (r // 32) + c."""
    across = -(-scales.shape[1] // 4)
    flat = np.zeros(512 * across, np.uint8)
    for (r, c), code in np.ndenumerate(scales.view(np.uint8)):
        flat[512 * (c // 4) + 16 * (r % 32) + 4 * (r // 32) + c % 4] = code
    return flat.reshape(32, 16 * across).view(scales.dtype)


def layouts():
    """For each: the tensors of a layer, the weight that its library makes of them, and any metadata."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.uniform(0.02, 0.2, shape).astype(np.float32)

    fp8, fp6, fp4 = (
        (rng.normal(size=(N, K)) * 2).astype(dtype) for dtype in (E4M3.dtype, ml_dtypes.float6_e2m3fn, E2M1.dtype)
    )
    v8, v6, v4 = (each.astype(float) for each in (fp8, fp6, fp4))
    pairs = fp4.view(np.uint8)[:, ::2] | fp4.view(np.uint8)[:, 1::2] << 4
    bits = np.unpackbits(fp6.view(np.uint8)[..., None], axis=-1, count=6, bitorder="little")
    triples = np.packbits(bits.reshape(N, -1), axis=-1, bitorder="little")
    ints, zeros = rng.integers(-8, 8, (N, K), np.int8), rng.integers(-3, 3, (N, 1), np.int8)
    one, rows, squares, groups, pre = np.float32(0.3), draw(N, 1), draw(1, 2), draw(N, 3), draw(K) * 9
    nv, mx = (draw(N, K // 16) * 99).astype(E4M3.dtype), (draw(N, K // 32) * 2).astype(SCALE_DTYPE)
    in_nv, in_mx = v4 * spread(nv, 1, 16) / 150, spread(mx, 1, 32)
    second, mx_bytes = np.float32(1 / 150), mx.view(np.uint8)
    modelopt = {"weight": pairs, "weight_scale": nv, "weight_scale_2": second, "input_scale": one}
    torchao = {"_weight_qdata": pairs, "_weight_per_tensor_scale": second, "_weight_act_per_tensor_scale": one}

    def words(values):
        nibbles = (values + 8).astype(np.uint32).reshape(len(values), -1, 8)
        return (nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)

    def described(**fields):
        return {"up.weight": json.dumps({"_type": "MXTensor", "_data": {"block_size": 32, **fields}})}

    return {
        "DeepSeek": ({"weight": fp8, "weight_scale_inv": squares}, v8 * spread(squares, 128, 128)),
        "compressed-tensors FP8": ({"weight": fp8, "weight_scale": one, "input_scale": one}, v8 * one),
        "compressed-tensors rows": ({"weight": fp8, "weight_scale": rows, "weight_zero_point": 0 * zeros}, v8 * rows),
        "compressed-tensors groups": ({"weight": fp8, "weight_scale": groups}, v8 * spread(groups, 1, 64)),
        "compressed-tensors int8": (
            {"weight": ints, "weight_scale": rows, "weight_zero_point": zeros},
            (ints - zeros) * rows,
        ),
        "compressed-tensors int4": (
            {
                "weight_packed": words(ints),
                "weight_shape": [N, K],
                "weight_scale": rows,
                "weight_zero_point": words(zeros.T).T,
            },
            (ints - zeros) * rows,
        ),
        "compressed-tensors NVFP4": (
            {"weight_packed": pairs, "weight_scale": nv, "weight_global_scale": [150.0], "input_global_scale": one},
            in_nv,
        ),
        "compressed-tensors MXFP4": ({"weight_packed": pairs, "weight_scale": mx_bytes}, v4 * in_mx),
        "compressed-tensors MXFP6": ({"weight_packed": triples, "weight_scale": mx_bytes}, v6 * in_mx),
        "ModelOpt NVFP4": (modelopt, in_nv),
        "ModelOpt AWQ": (modelopt | {"pre_quant_scale": pre}, in_nv * pre),
        "ModelOpt int4": (
            {
                "weight": (ints[::2] & 15 | ints[1::2] << 4).view(np.uint8),
                "weight_scale": groups,
                "pre_quant_scale": pre,
            },
            ints * spread(groups, 1, 64) * pre,
        ),
        "ModelOpt MXFP8": ({"weight": fp8, "weight_scale": mx_bytes}, v8 * in_mx),
        "ModelOpt blocks": ({"weight": fp8, "weight_scale": squares[:, None, :, None]}, v8 * spread(squares, 128, 128)),
        "torchao FP8": ({"_weight_qdata": fp8, "_weight_scale": rows}, v8 * rows),
        "torchao NVFP4": (torchao | {"_weight_scale": nv}, in_nv),
        "torchao NVFP4 swizzled": (torchao | {"_weight_scale": swizzled(nv)}, in_nv),
        "torchao MXFP6 swizzled": (
            {"_weight_qdata": fp6.view(np.uint8), "_weight_scale": swizzled(mx)},
            v6 * in_mx,
            described(elem_dtype="fp6_e2m3", is_swizzled_scales=True),
        ),
    }


LAYOUTS = layouts()
WEIGHT = "m.safetensors:up.weight"


def save_layer(layout):
    tensors, weight, *metadata = LAYOUTS[layout]
    others = {"up.bias": np.ones(N, "f4"), "down.weight": np.eye(2, dtype=E4M3.dtype), "down.weight_scale": [9.0]}
    save("m.safetensors", {f"up.{name}": each for name, each in tensors.items()} | others, *metadata)
    return weight


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoints_weight_has_its_librarys_values(command, rng, layout):
    w, x = save_layer(layout), rng.standard_normal((6, K), np.float32)
    command("convert", WEIGHT, "--to", "fp32", "-o", "w.npy")
    np.testing.assert_allclose(np.load("w.npy"), w, rtol=1e-6)
    np.savez("x.npz", x=x, t=x.T)
    for words, exact in (((WEIGHT, "x.npz:t"), w @ x.T), (("x.npz:x", WEIGHT, "--b-transposed"), x @ w.T)):
        report = command.json("gemm", *words, "-o", "d.npy")
        assert report["relative_error"] == pytest.approx(distance(np.load("d.npy"), exact), rel=1e-3)
        assert report["relative_error"] < (0.15 if "FP4" in layout or "AWQ" in layout else 0.05)


@pytest.mark.parametrize("has_index", [True, False])
def test_scales_in_another_shard(command, has_index):
    tensors, w = LAYOUTS["ModelOpt AWQ"]
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    places = {f"up.{name}": second if name in ("pre_quant_scale", "weight_scale_2") else first for name in tensors}
    for shard in (first, second):
        save(shard, {name: tensors[name[3:]] for name in places if places[name] == shard})
    if has_index:
        Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    command("convert", f"{first}:up.weight", "--to", "fp32", "-o", "w.npy")
    np.testing.assert_allclose(np.load("w.npy"), w, rtol=1e-6)
    Path(second).unlink()
    command.refuses("convert", f"{first}:up.weight", "-o", "y.npy", because=second if has_index else "shards")


def test_the_configuration_settles_the_length_of_a_group(command):
    save("m.safetensors", {"weight": np.ones((2, K), E4M3.dtype), "weight_scale": np.float32([[1, 2], [1, 2]])})
    config = {"quantization_config": {"config_groups": {"group_0": {"weights": {"group_size": 96}}}}}
    Path("config.json").write_text(json.dumps(config))
    command("convert", "m.safetensors", "--to", "fp32", "-o", "w.npy")
    assert np.load("w.npy").tolist() == [[1] * 96 + [2] * 96] * 2


WRITTEN = [f"--recipe {recipe} -o x.{suffix}" for recipe in RECIPES for suffix in ("npz", "safetensors")]
WRITTEN += ["--recipe rowwise --axis 0 -o x.npz", "--recipe mxfp4 --packed -o x.npz", "--mx x.npz -o x.npz"]
WRITTEN += ["--mx s.npy -o x.safetensors", "--recipe nvfp4 --scales s.npz -o x.npz", "--mx x.npz:s -o x.npz:layer.y"]


@pytest.mark.parametrize("written", WRITTEN)
def test_every_argument_of_every_command_applies_the_scales_that_we_write(command, rng, written):
    np.save("x.npy", given := rng.standard_normal((64, 64), np.float32) / 3)
    np.save("eye.npy", np.eye(64, dtype=np.float32))
    command("convert", "x.npy", *written.split())
    stored = written.split()[-1]
    command("convert", stored, "--to", "fp32", "-o", "y.npy")
    x = np.load("y.npy").astype(float)
    assert distance(x, given) < (0.13 if "fp4" in written else 0.04)
    for words, exact in {
        "attention X X X": softmax(x @ x.T / 8) @ x,
        "attention eye.npy eye.npy eye.npy --bias X": softmax(np.eye(64) / 8 + x),
        "gemm X X": x @ x,
        "gemm eye.npy eye.npy -c X": np.eye(64) + x,
    }.items():
        report = command.json(*words.replace("X", stored).split(), "-o", "d.npy")
        assert report["relative_error"] == pytest.approx(distance(np.load("d.npy"), exact), rel=1e-2, abs=1e-6)
        assert report["relative_error"] < 0.15 and "warning" not in command.err
    command("softmax", stored, "--to", "fp16", "-o", "p.npy")
    np.testing.assert_allclose(np.load("p.npy"), softmax(x), rtol=1e-3)
    if "tensor" not in written:
        assert command("compare", stored, stored) == command("compare", "y.npy", "y.npy")


def test_attention_keeps_codes_that_have_one_scale(command):
    np.save("eye.npy", np.eye(2, dtype=np.float32))
    command("convert", "eye.npy", "--recipe", "tensor", "-o", "x.safetensors")
    command("attention", *["x.safetensors"] * 3, "-o", "o.npy")
    np.testing.assert_allclose(np.load("o.npy"), [[0.67, 0.33], [0.33, 0.67]], atol=0.01)
    assert "quantised" not in command.err


@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_a_format_that_names_codes_does_not_round_their_values_again(command, rng, suffix):
    np.save("x.npy", x := rng.standard_normal((4, 8), np.float32) / 1e6)
    command("convert", "x.npy", "--recipe", "rowwise", "-o", f"v.{suffix}", "--scales", "s.csv")
    command("attention", "x.npy", "x.npy", f"v.{suffix}", "--v-format", "e4m3", "--v-scales", "s.csv", "-o", "o.npy")
    assert distance(np.load("o.npy")[0], x.mean(0)) < 0.1


def test_a_scaled_file_may_be_replaced_by_its_successor(command):
    np.save("x.npy", np.eye(2) / 3)
    for source, recipe in (("x.npy", "tensor"), ("y.npz", "rowwise")):
        command("convert", source, "--recipe", recipe, "-o", "y.npz")
    np.testing.assert_allclose(files.read("y.npz").astype(float) * np.load("y.npz")["y_scale"], np.eye(2) / 3, 1e-6)


def test_a_bias_has_its_scale(command):
    np.save("eye.npy", np.eye(2))
    save("b.safetensors", {"b": np.array([2, 4], E4M3.dtype), "b_scale": np.float32(0.25)})
    command("gemm", "eye.npy", "eye.npy", "--bias", "b.safetensors", "-o", "d.npy")
    assert np.load("d.npy").tolist() == [[1.5, 1], [0.5, 2]]


EYE = np.eye(4, dtype=E4M3.dtype)
USES = ["gemm FILE x.npy", "gemm x.npy FILE", "gemm x.npy x.npy -c FILE", "gemm x.npy x.npy --bias FILE"]
USES += ["attention x.npy x.npy FILE", "attention x.npy x.npy x.npy --bias FILE", "softmax FILE", "convert FILE"]
USES += ["compare FILE x.npy"]


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({}, "there is no up.weight_scale"),
        ({"weight_scale": np.ones(3, "f4")}, "scales (3,) do not fit"),
        ({"weight_scale": np.nan}, "NaN or Inf"),
        ({"weight_scale": 2.0, "weight": np.eye(4, dtype=BF16.dtype)}, "not FP8"),
        ({"weight_scale": 2.0, "weight": np.eye(4, dtype="i4")}, "not FP8"),
        ({"weight_scale": 2.0, "weight": np.eye(4, dtype="u1")}, "does not say of which format"),
        ({"weight_scale": 2.0, "weight_scale_inv": 0.5}, "only one can be its scale"),
        ({"weight_global_scale": 2.0}, "but no up.weight_scale"),
        ({"weight_scale": 2.0, "weight_global_scale": 0.0}, "global scale is zero"),
        ({"weight_scale": 2.0, "weight_g_idx": [0, 0, 0, 0]}, "up.weight_g_idx lies beside it"),
        ({"weight_scale": 2.0, "R4_input.weight": np.eye(4)}, "up.R4_input.weight lies beside it"),
        ({"weight_scale": 2.0, "weight_quantizer._svdquant_lora_a": np.eye(4)}, "svdquant_lora_a lies beside it"),
        ({"scale_weight": 2.0}, "up.scale_weight lies beside it"),
    ],
)
def test_scales_that_cannot_be_applied_are_refused_wherever_the_tensor_goes(command, tensors, cause):
    np.save("x.npy", np.eye(4))
    save("m.safetensors", {f"up.{name}": each for name, each in ({"weight": EYE} | tensors).items()})
    for words in USES:
        command.refuses(*words.replace("FILE", WEIGHT).split(), "-o", "d.npy", because=cause)


def test_an_option_names_scales_that_have_another_name_or_says_that_there_are_none(command):
    np.save("x.npy", np.eye(4))
    save("m.safetensors", {"up.weight": EYE, "up.scale_weight": np.float32(3)})
    for scales, factor in (("m.safetensors:up.scale_weight", 3), (0.25, 0.25), (1, 1)):
        for words in (("gemm", "x.npy", WEIGHT, "--b-scales"), ("convert", WEIGHT, "--to", "fp32", "--from-scales")):
            command(*words, scales, "-o", "d.npy")
            np.testing.assert_allclose(np.load("d.npy"), factor * np.eye(4), rtol=1e-6)


def test_named_scales_do_not_drop_the_second_scale_or_apply_it_twice(command):
    w = save_layer("ModelOpt NVFP4")
    np.save("x.npy", np.eye(K)[:4])
    words = ("gemm", "x.npy", WEIGHT, "--b-transposed", "--b-scales", f"{WEIGHT}_scale", "-o", "d.npy")
    command.refuses(*words, "--scale", 1 / 150, because="leave out --scale")
    command(*words)
    np.testing.assert_allclose(np.load("d.npy"), w.T[:4], rtol=1e-5)


def test_a_square_weight_whose_scales_lie_the_other_way_is_refused(command):
    np.save("x.npy", np.eye(4))
    for scales in ({"up.weight_scale": np.ones((4, 1))}, {"up.weight_scale": 1.0, "up.pre_quant_scale": np.ones(4)}):
        save("m.safetensors", {"up.weight": EYE} | scales)
        command.refuses("gemm", "x.npy", WEIGHT, "-o", "d.npy", because="--b-transposed")


@pytest.mark.parametrize(
    ("fmt", "words", "option", "wanted"),
    [
        ("e5m2", "gemm FILE x.npy", "--a-format", [11, 0]),
        ("e5m2", "gemm zero.npy x.npy --bias FILE", "--bias-format", [1, 2]),
        ("bf16", "gemm zero.npy x.npy --bias FILE", "--bias-format", [1, 2]),
        ("bf16", "gemm zero.npy x.npy -c FILE --to fp32", "--c-format", [1, 2]),
        ("e5m2", "attention zero.npy zero.npy FILE", "--v-format", [1, 2]),
        ("e5m2", "convert FILE --to fp32", "--from", [1, 2]),
    ],
)
def test_codes_are_refused_until_an_option_or_their_file_names_their_format(command, fmt, words, option, wanted):
    np.save("row.npy", np.float32([[1, 2]]))
    np.save("x.npy", np.float32([[3, 0], [4, 0]]))
    np.save("zero.npy", np.zeros((1, 2)))
    for name in ("codes.npy", "codes.npz"):
        command("convert", "row.npy", "--to", fmt, "-o", name)
    bare, named = (words.replace("FILE", name).split() for name in ("codes.npy", "codes.npz"))
    command.refuses(*bare, "-o", "d.npy", because=f"name it with {option}")
    for told in ([*bare, option, fmt], named):
        command(*told, "-o", "d.npy")
        assert np.load("d.npy").tolist() == [wanted]


def test_bytes_for_blocks_of_16_need_their_recipe(command, rng):
    q = bwgmma.quantize(rng.standard_normal((2, 64), np.float32), recipe="nvfp4")
    specimens.write("a.safetensors", q.codes)
    np.save("s.npy", q.scales.view(np.uint8))
    scales = ("--a-scales", "s.npy", "--b-scales", "s.npy")
    words = ("gemm", "a.safetensors", "a.safetensors", "--b-transposed", *scales, "--scale", q.scale**2, "-o", "d.npy")
    command.refuses(*words, because="--recipe nvfp4")
    command.refuses("softmax", "a.safetensors", "--from-scales", "s.npy", "-o", "p.npy", because="E4M3 or E8M0")
    command(*words, "--recipe", "nvfp4")
    np.testing.assert_allclose(np.load("d.npy"), q.dequantize() @ q.dequantize().T, rtol=1e-5)


def test_a_float_mask_of_zeros_is_refused(command):
    np.savez("h.npz", x=np.eye(2), zeros=np.zeros((2, 2), "f4"), ones=np.ones((2, 2), "f4"))
    words = ("attention", "h.npz:x", "h.npz:x", "h.npz:x", "-o", "o.npy")
    command.refuses(*words, "--mask", "h.npz:zeros", because="hides none")
    assert command(*words, "--bias", "h.npz:zeros") == command(*words, "--mask", "h.npz:ones")


@pytest.mark.parametrize("name", ["gemm", "compare"])
def test_integers_times_floats_names_both_formats(command, name):
    np.savez("m.npz", i=np.eye(2, dtype="i1"), f=np.eye(2, dtype="f4"))
    output = ["-o", "d.npy"] * (name == "gemm")
    command.refuses(name, "m.npz:i", "m.npz:f", *output, because="m.npz:i is int8 and m.npz:f is fp32")
    for options in (("--a-format", "bf16", "--b-format", "bf16"), ("--b-format", "int8"))[: 1 + len(output)]:
        command(name, "m.npz:i", "m.npz:f", *output, *options)


# `bwgmma convert` of release 4d71dc4 wrote these files, and its Python functions gave the arrays of values.npz.
@pytest.mark.parametrize(
    ("words", "values"),
    [
        *[(f"{recipe}.safetensors", recipe) for recipe in RECIPES],
        *[(f"{recipe}.npz --from {RECIPES[recipe][0].name}", recipe) for recipe in RECIPES],
        ("mx.safetensors", "mx"),
        ("mx.npz:y --from e3m2", "mx"),
        ("packed.npy --from e2m1 --from-packed --from-scales packed_scales.npy", "mxfp4"),
        ("apart.npy --from e2m1 --from-scales apart_scales.npz:y_scale", "nvfp4"),
        ("rowwise.csv --from-scales rowwise_scales.csv", "rowwise"),
        ("e5m2.npy --from e5m2", "e5m2"),
        ("bf16.npy --from bf16", "bf16"),
    ],
)
def test_what_a_release_wrote_opens_whole(command, words, values):
    command("convert", *(RELEASED / x if "." in x else x for x in words.split()), "--to", "fp32", "-o", "y.npy")
    same_bits(np.load("y.npy"), np.load(RELEASED / "values.npz")[values])
