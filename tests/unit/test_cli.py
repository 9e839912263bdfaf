"""The data commands, as a user runs them."""

from pathlib import Path

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import E4M3


def test_converted_codes_feed_gemm(command, matrices):
    command("convert", "a.npy", "-o", "a8.npy", "--rounding", "stochastic", "--seed", 4)
    command("convert", "b.csv", "-o", "b8.safetensors")
    assert "out of range" in command.out
    Path("c.csv").write_text("0.5")
    command("gemm", "a8.npy", "b8.safetensors", "--a-format", "e4m3", "-c", "c.csv", "--scale", 2, "-o", "d.csv")
    a, b = bwgmma.convert(matrices[0], rounding="stochastic", seed=4), bwgmma.convert(matrices[1])
    np.testing.assert_array_equal(np.loadtxt("d.csv", delimiter=","), bwgmma.gemm(a, b, np.float32(0.5), scale=2))


def test_the_recipe_mxfp8_clips_nothing(command):
    np.save("x.npy", np.float32([0.99]))
    command("convert", "x.npy", "--recipe", "mxfp8", "-o", "y.npz")
    command("convert", "y.npz", "--to", "fp32", "-o", "y.npy")
    assert np.load("y.npy") == 1


def test_convert_reads_codes_and_random_words(command):
    np.save("x.npy", np.float32([1.125, 1.125]).astype(E4M3.dtype))
    np.save("r.npy", np.uint32([2**31 - 1, 2**31]))
    command.refuses("convert", "x.npy", "-o", "y.npy", because="name it with --from")
    command(
        "convert",
        "x.npy",
        "--from",
        "e4m3",
        "--to",
        "e5m2",
        "--rounding",
        "stochastic",
        "--random",
        "r.npy",
        "-o",
        "y.npy",
    )
    assert list(np.load("y.npy")) == [0x3C, 0x3D]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gemm a.npy a.npy -o d.npy", "70 columns"),
        ("gemm a.npy none.npy -o d.npy", "cannot read none.npy: No such file"),
        ("gemm a.npy b.csv -o none/d.npy", "does not exist"),
        ("gemm a.npy b.csv -o d.mat", "is not a .npy"),
        ("gemm a.npy b.csv -o d.npy --scale 1e39", "finite FP32 number"),
        ("gemm a.npy b.csv -o d.npy --backend fpga", "invalid choice"),
        ("gemm a.npy b.csv", "required"),
        ("gemm many.npz b.csv -o d.npy", "FILE:NAME"),
        ("gemm many.npz:w b.csv -o d.npy", "no array 'w'"),
        ("softmax many.npz:empty -o p.npy", "holds no values"),
        ("softmax many.npz:text -o p.npy", "not a supported float format"),
        ("softmax many.npz:cube -o p.csv", "CSV holds two axes"),
        ("softmax many.npz:huge -o p.npy", "beyond the range of float32"),
        ("softmax a.npy -o p.npy --scale -1", "positive normal"),
        ("convert a.npy -o y.npy --rounding stochastic", "exactly one of random and seed"),
        ("convert many.npz:inf -o y.npy --to e2m1", "--saturate all"),
        ("convert a.npy -o y.npy --from e4m3", "leave out --from"),
        ("verilog dot --lanes 2", "--lanes is not a parameter of dot"),
        ("verilog softmax --lanes 17 -o out", "from 1 to 16"),
        ("verilog dot --prefix 8bit -o out", "not a Verilog name"),
        ("verilog dot -o a.npy", "not a folder"),
        ("synth dot --liberty none.lib", "does not exist"),
        ("synth dot --liberty b.csv", "not a liberty file"),
        ("sim --bench distilgpt2 --sim icarus", "verilator only"),
        ("tools vivado", "must be one of"),
    ],
)
def test_bad_input_gets_one_sentence_and_no_file(command, matrices, words, cause):
    np.savez("many.npz", empty=np.zeros((0, 3)), text=["a"], cube=np.zeros((2, 2, 2)), huge=[1e300], inf=[np.inf])
    command.refuses(*words.split(), because=cause)


def test_gemm_in_other_formats(command, matrices):
    a, b = matrices[0][:, :68], matrices[1][:68].astype(np.float32) / 1e4
    np.save("a.npy", bwgmma.prune(a))
    np.save("b.npy", b)
    command("convert", "a.npy", "-o", "a4.npy", "--to", "e2m1", "--mx", "sa.npy")
    command("convert", "b.npy", "-o", "b8.npy", "--mx", "sb.npy", "--axis", 0)
    scaled = ("--a-format", "e2m1", "--b-format", "e4m3", "--a-scales", "sa.npy", "--b-scales", "sb.npy")
    assert (
        command.json("gemm", "a4.npy", "b8.npy", "-o", "d.npy", "--profile", "b200", *scaled)["relative_error"] < 1e-6
    )
    command("convert", "b8.npy", "--from", "e4m3", "--to", "fp32", "--scale", "sb.npy", "--axis", 0, "-o", "back.npy")
    np.testing.assert_allclose(np.load("back.npy"), b, rtol=0.13, atol=1e-4)

    halves = ("--a-format", "bf16", "--b-format", "bf16", "--to", "fp16", "--profile", "a100")
    report = command.json("gemm", "a.npy", "b.npy", "-o", "d.npy", "--sparse", *halves)
    assert report["macs"] == 20 * 34 * 9 and report["format"] == "fp16" and report["relative_error"] < 0.01
    np.save("i.npy", np.full((2, 2), 100, np.int8))
    Path("c.csv").write_text("2147483000")
    command("gemm", "i.npy", "i.npy", "-c", "c.csv", "--saturate", "-o", "d.npy")
    assert (np.load("d.npy") == 2**31 - 1).all()


def test_compare_ranks_the_profiles(command, rng):
    np.savez("m.npz", a=rng.normal(size=(8, 300)), b=rng.normal(size=(300, 8)))
    report = command.json("compare", "m.npz:a", "m.npz:b", "--plot", "errors.svg")
    errors = report["relative_error"]
    assert report["k"] == [32, 64, 128, 256, 300]
    assert (
        errors["exact"][-1] <= errors["blackwell_fp8"][-1] < 1e-6 < errors["hopper_fp8"][0] < errors["hopper_fp8"][-1]
    )
    assert "hopper_fp8" in Path("errors.svg").read_text()
    assert "mma_sync" in command("compare", "m.npz:a", "m.npz:b")
