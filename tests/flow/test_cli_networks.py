"""`bwgmma infer` and `bwgmma estimate` on networks, as a user tries them."""

import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bwgmma
from tests.support.onnx_files import Sketch, relative_error, runtime, tiny_bert, tiny_resnet
from tests.support.paths import STORED

RUN = "infer", "net.onnx", "-o", "out.npz"


@pytest.fixture
def sketch(command):
    return Sketch(Path())


@pytest.fixture
def tagger(sketch):
    """net.onnx has open axes, two inputs and two outputs. The inputs lie in ids.npy and x.npy."""
    ids, x = sketch.input("ids", np.array([[3, 1, 4]])), sketch.input("x", sketch.normal(1, 3, 16))
    hidden = sketch.Add(sketch.Gather(sketch.normal(5, 16), ids), x)
    sketch.save(hidden, sketch.linear(hidden, 16, 7), open_axes={0: "batch", 1: "tokens"})
    for name, values in sketch.inputs.items():
        np.save(f"{name}.npy", values)
    return sketch


def wanted(inputs):
    return bwgmma.load_network("net.onnx", shapes={name: x.shape for name, x in inputs.items()}).run(inputs)


def assert_same(found, expected):
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in found.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in expected.items()
    }


def test_the_outputs_have_the_files_names_and_the_shapes_come_from_the_inputs(command, tagger):
    report = command.json(*RUN, "--input", "ids=ids.npy", "--input", "x=x.npy")
    found = dict(np.load("out.npz"))
    assert_same(found, wanted(tagger.inputs))
    assert (report["macs"], report["backend"], "cycles" in report) == (3 * 16 * 7, "model", False)
    for (name, values), exact in zip(found.items(), runtime("net.onnx").run(None, tagger.inputs), strict=True):
        assert relative_error(values, exact) < 0.06
        assert values[tuple(report["outputs"][name]["argmax"])] == values.max()
        assert report["outputs"][name]["shape"] == list(exact.shape)


@pytest.mark.parametrize(
    "words",
    [
        "--input all=both.npz",
        "--input x=x.safetensors --input ids=all=both.npz:ids",
        "--input x.safetensors --input ids=ids.csv",
        "--input ids=narrow.npy --input x=wide.npy",
        "--input ids=flat.npy --shape ids=1x3 --input x=x.csv --shape x=1,3,16",
    ],
)
def test_inputs_as_users_save_them_give_the_same_bits(command, tagger, words):
    ids, x = tagger.inputs.values()
    np.savez("all=both.npz", x=x, ids=ids)
    safetensors.numpy.save_file({"x": x}, "x.safetensors")
    Path("ids.csv").write_text("3,1,4\n")
    np.savetxt("x.csv", x[0], delimiter=",")
    np.save("narrow.npy", ids.astype(">i2"))
    np.save("wide.npy", np.asfortranarray(x, np.float64))
    np.save("flat.npy", ids[0])
    command(*RUN, *words.split())
    assert_same(np.load("out.npz"), wanted(tagger.inputs))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--input ids=ids.npy", "'x'"),
        ("--input ids=ids.npy --input x=x.npy --input y=x.npy", "has no input 'y', only 'ids', 'x'"),
        ("--input ids=ids.npy --input x=x.npy --input x=ids.npy", "'x' is given twice"),
        ("--input x.npy", "--input takes NAME=FILE"),
        ("--input x=", "--input takes NAME=FILE"),
        ("--input none.npz", "cannot read none.npz"),
        ("--input x=none.npy", "cannot read none.npy"),
        ("--input x=photo.jpg", "photo.jpg is not a .npy"),
        ("--input ids=ids.npy --input x=ids.npy", "must fit (batch, tokens, 16)"),
        ("--input ids=floats.npy --input x=x.npy", "must hold integers"),
        ("--input ids=halves.csv --input x=x.npy", "halves.csv holds other numbers"),
        ("--input ids=large.csv --input x=x.npy", "not 9"),
        ("--input ids=ids.npy --input x=huge.npy", "beyond the range of float32"),
        ("--input ids=ids.npy --input x=x.npy --shape x=1x16x3", "its file has (1, 3, 16)"),
        ("--shape ids=1x3 --shape ids=1x4", "two shapes"),
        ("--shape 1x3", "such as input_ids=1x128"),
        ("--input ids=ids.npy --input x=x.npy -o out.npy", "would both go there"),
        ("--input ids=ids.npy --input x=x.npy -o nowhere/out.npz", "nowhere does not exist"),
        ("--input both.npz -o both.npz", "it is an input"),
        ("--input both.npz --backend verilator --trace net.onnx", "it is an input"),
        ("--input both.npz --memory ddr3", "need an RTL backend or the estimate"),
        ("--input both.npz --backend estimate --preset fpga", "vector unit"),
    ],
)
def test_bad_input_is_refused_with_its_cause(command, tagger, words, cause):
    np.savez("both.npz", **tagger.inputs)
    np.save("floats.npy", np.ones((1, 3)))
    np.save("huge.npy", np.full((1, 3, 16), 1e300))
    Path("halves.csv").write_text("1,2.5,3\n")
    Path("large.csv").write_text("1,9,3\n")
    command.refuses(*RUN, *words.split(), because=cause)


@pytest.mark.parametrize("words", [RUN, ("estimate", "net.onnx")])
def test_a_network_that_is_missing_damaged_or_not_implemented_is_refused(command, sketch, words):
    command.refuses(*words, because="net.onnx: No such file")
    sketch.save(sketch.Sin(sketch.input("x", sketch.normal(2, 8)), name="wave"))
    command.refuses(*words, because="cannot run this network")
    assert "node 'wave' (Sin)" in command.err
    sketch.path.write_bytes(sketch.path.read_bytes()[:-9])
    command.refuses(*words, because="not a valid ONNX file")


def test_a_lone_output_goes_to_any_file_and_results_that_are_not_finite_are_counted(command, sketch):
    name = sketch.Neg(sketch.input("x", np.array([[1, np.inf, -2, np.nan]], np.float32)))
    sketch.save(name)
    np.save("x.npy", sketch.inputs["x"])
    report = command.json("infer", "net.onnx", "--input", "x=x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), -sketch.inputs["x"])
    assert report["outputs"] == {name: {"shape": [1, 4], "dtype": "float32", "argmax": None, "not_finite": 2}}
    assert "2 of 4 results are Inf or NaN" in command.err


def test_compare_points_at_the_layer_that_hurts(command, sketch):
    """The second product takes the difference of nearly equal sums, and the last only passes that error on."""
    x = sketch.Add(sketch.input("x", sketch.normal(8, 32)), 40.0)
    weights = sketch.normal(32, 32)
    hurt = sketch.MatMul(x, weights - weights.mean(axis=0))
    last = sketch.MatMul(hurt, sketch.normal(32, 16))
    sketch.save(last)
    np.savez("x.npz", **sketch.inputs)
    layers = {each["tensor"]: each for each in command.json(*RUN, "--input", "x.npz", "--compare")["layers"]}
    assert list(layers) == [x, hurt, last] and layers[hurt]["operator"] == "MatMul"
    assert layers[x]["relative_error"] == layers[x]["own_error"] < 2**-8
    assert layers[hurt]["own_error"] > 0.4 and layers[last]["own_error"] < 0.05

    found, [exact] = np.load("out.npz")[last].ravel(), runtime("net.onnx").run(None, sketch.inputs)
    assert layers[last]["relative_error"] == pytest.approx(relative_error(found, exact.ravel()))
    assert layers[last]["cosine"] == pytest.approx(
        found @ exact.ravel() / np.linalg.norm(found) / np.linalg.norm(exact)
    )
    rows = command(*RUN, "--input", "x.npz", "--compare").splitlines()[-3:]
    assert [row.split()[0] for row in rows] == list(layers) and rows[1].endswith(20 * "#")


@pytest.mark.parametrize(("make", "opset"), [(tiny_bert, 11), (tiny_resnet, 20)])
def test_compare_follows_a_whole_network(command, make, opset):
    sketch = Sketch(Path(), opset)
    sketch.save(last := make(sketch))
    np.savez("x.npz", **sketch.inputs)
    layers = command.json(*RUN, "--input", "x.npz", "--compare")["layers"]
    assert len(layers) > 4 and layers[-1]["tensor"] == last
    assert all(each["own_error"] < 0.08 and each["cosine"] > 0.99 for each in layers)


def test_compare_names_the_extra_that_it_needs(command, tagger, monkeypatch):
    monkeypatch.delitem(sys.modules, "bwgmma.accuracy.layers", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    command.refuses(*RUN, "--compare", because="bwgmma[onnx]")


def test_both_commands_estimate_the_same_cycles(command, sketch):
    sketch.save(tiny_resnet(sketch), open_axes={0: "batch"})
    np.savez("x.npz", **sketch.inputs)
    command.refuses("estimate", "net.onnx", because="--shape")
    report = command.json("estimate", "net.onnx", "--shape", "pixels=2x3x20x20", "--mhz", 250)
    ran = command.json(*RUN, "--input", "x.npz", "--backend", "estimate", "--memory", "ddr3")
    for key in ("cycles", "macs", "macs_per_cycle", "use_of_peak", "cycles_are_estimated"):
        assert report[key] == ran[key]
    convolutions = 100 * 16 * 3 * 49 + 9 * 32 * (16 * 9 + 32 * 9 + 16)
    assert (report["macs"], report["macs_per_cycle"]) == (2 * (convolutions + 32 * 10), 512)
    assert report["cycles"] == sum(step["cycles"] for step in report["steps"].values())
    assert report["runs_per_second"] == pytest.approx(250e6 / report["cycles"])


def test_names_stay_text_in_the_table_and_the_plot(command, sketch):
    sketch.save(sketch.MatMul(sketch.input("x", sketch.normal(4, 32)), sketch.normal(32, 8), name="$\\no{$\x1b[2J"))
    text = command("estimate", "net.onnx", "--plot", "time.svg")
    assert "\x1b" not in text and "estimated cycles" in text
    assert all("no{$\\x1b[2J" in each for each in (text, Path("time.svg").read_text()))


@pytest.mark.parametrize("words", ["--prompt-tokens 5", "--context 5", "--recipe block128", "--revision main"])
def test_the_options_of_language_models_are_refused_for_a_network(command, tagger, words):
    command.refuses("estimate", "net.onnx", *words.split(), because=f"{words.split()[0]} does not apply to")


def test_an_image_gives_the_bits_and_the_steps_of_its_onnx_file(command, tagger):
    np.savez("both.npz", **tagger.inputs)
    command("build", "net.onnx", "--shape", "ids=1x3", "-o", "net.bwg")
    report = command.json("infer", "net.bwg", "--input", "both.npz", "-o", "out.npz", "--backend", "estimate")
    assert_same(np.load("out.npz"), wanted(tagger.inputs))
    stored = command.json("estimate", "net.bwg", "--memory", "ideal")
    fresh = command.json("estimate", "net.onnx", "--shape", "ids=1x3", "--memory", "ideal")
    assert stored["cycles"] == report["cycles"] == pytest.approx(fresh["cycles"], rel=0.05)
    assert [(name, x["macs"]) for name, x in stored["steps"].items()] == [
        (name, x["macs"]) for name, x in fresh["steps"].items()
    ]

    run = "infer", "net.bwg", "-o", "other.npz", "--input"
    np.save("longer.npy", np.zeros((1, 4), int))
    command.refuses(*run, "ids=longer.npy", "--input", "x=x.npy", because="was built for the shape (1, 3)")
    command.refuses(*run, "both.npz", "--compare", because="only the ONNX file names the tensors")
    command.refuses(*run, "both.npz", "--cpu", "vexriscv", "--backend", "estimate", because="verilator")
    command.refuses("estimate", "net.bwg", "--smem-kib", 32, because="is for another tile")
    Path("net.bwg").write_bytes(Path("net.bwg").read_bytes()[:-1])
    command.refuses(*run, "both.npz", because="is cut")
    command.refuses("estimate", "net.bwg", because="is cut")


def test_a_language_models_image_is_estimated_as_it_generates(command):
    """Its context is 40, so a prompt of 35 takes two blocks, of which most tokens only fill the second."""
    image = STORED / "images" / "language_model.bwg"
    report = command.json("estimate", image, "--prompt-tokens", 35)
    words = (
        "--token-ids",
        ",".join(35 * "5"),
        "--new-tokens",
        2,
        "--past-end",
        "--backend",
        "estimate",
        "--memory",
        "ddr3",
    )
    ran = command.json("generate", image, *words)
    assert report["prompt"]["cycles"] == ran["prompt_cycles"]
    assert report["token"]["cycles"] == ran["decoding_cycles_per_token"]
    assert report["prompt"]["macs"] + report["token"]["macs"] == ran["macs"]
    assert "A token after 39" in command("estimate", image)
    command.refuses("estimate", image, "--context", 40, because="--context must be")
