"""Loading ONNX files: shapes, external data, damage, refusals, and the checks of a run's inputs."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import bwgmma
from tests.support.onnx_files import Sketch, relative_error, runtime, tiny_bert


@pytest.fixture
def s(tmp_path):
    return Sketch(tmp_path)


def small(s):
    return s.Relu(s.linear(s.input("x", s.normal(3, 20)), 20, 30))


@pytest.mark.parametrize("opset", [11, 13, 18, 23])
def test_open_axes_take_their_sizes_from_shapes(tmp_path, opset):
    s = Sketch(tmp_path, opset)
    path = s.save(y := tiny_bert(s), open_axes={0: "batch"})
    with pytest.raises(ValueError, match=r"shape of the input 'input_ids' open, as \(batch, 19\)"):
        bwgmma.load_network(path)
    net = bwgmma.load_network(str(path), shapes={"input_ids": (2, 19)})
    assert [(port.name, port.shape) for port in net.inputs] == [(name, (2, 19)) for name in s.inputs]
    assert relative_error(net.run(s.inputs)[y], runtime(path).run(None, s.inputs)[0]) < 0.08


@pytest.mark.parametrize(
    "shapes, message",
    [
        ({"ids": (2, 19)}, "no input 'ids', only 'input_ids', 'attention_mask'"),
        ({"input_ids": (2, 20)}, r"must fit \(batch, 19\)"),
        ({"input_ids": (2,)}, r"must fit \(batch, 19\)"),
        ({"input_ids": (0, 19)}, "must be from 1 to"),
        ({"input_ids": (2**27, 19)}, "past the limit"),
        ({"input_ids": "2x19"}, "must be a tuple of integers"),
        ({"input_ids": (2, 19), "attention_mask": (3, 19)}, "'batch' is given the sizes 2 and 3"),
        ([2, 19], "must be a dict"),
    ],
)
def test_wrong_shapes(s, shapes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bwgmma.load_network(s.save(tiny_bert(s), open_axes={0: "batch"}), shapes=shapes)


@pytest.mark.parametrize("opset", [10, 24])
def test_other_opsets(tmp_path, opset):
    s = Sketch(tmp_path, opset)
    with pytest.raises(ValueError, match=f"has opset {opset}, but only opsets 11 to 23"):
        s.load(small(s))


def test_external_data_is_read_only_from_beside_the_file(s, tmp_path):
    expected = s.load(y := small(s)).run(s.inputs)[y]
    (folder := tmp_path / "inner").mkdir()
    onnx.save(s.model(y), path := folder / "net.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert np.array_equal(bwgmma.load_network(path).run(s.inputs)[y], expected)

    data = (folder / "data").read_bytes()
    (tmp_path / "outside").write_bytes(data)
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "cut").write_bytes(data[:-4])
    for location in "../outside", str(tmp_path / "outside"), "link", "missing", "cut":
        model = onnx.load(path, load_external_data=False)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        (folder / "other.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="not a valid ONNX file"):
            bwgmma.load_network(folder / "other.onnx")


def test_a_damaged_file_is_refused_or_runs(s):
    x = s.LayerNormalization(s.input("x", s.normal(2, 3, 4)), s.normal(4))
    whole = s.save(s.Gemm(s.Reshape(s.Transpose(x, perm=[1, 0, 2]), [6, 4]), s.normal(2, 4), transB=1)).read_bytes()
    refused = 0
    for trial in range(150):
        damaged, place = bytearray(whole), s.rng.integers(len(whole))
        damaged[place] ^= 1 << s.rng.integers(8)
        s.path.write_bytes(damaged if trial % 10 else whole[:place])
        try:
            net = bwgmma.load_network(s.path)
        except ValueError:
            refused += 1
        else:
            net.run({port.name: np.ones(port.shape, port.dtype) for port in net.inputs})
    assert 50 < refused < 150


def test_a_refusal_names_every_node_at_fault(s):
    x = s.Det(s.input("x", s.normal(4, 8, 3, 3)), name="first")
    x = s.LayerNormalization(x, s.input("scale", s.normal(8)), name="second")
    x = s.Cast(s.Cast(s.Relu(x), to=TensorProto.INT32, name="third"), to=TensorProto.FLOAT)
    s.Det(s.normal(3, 3), name="unused")
    x = s.Hardmax(s.Special(x, domain="com.example", name="fourth"), name="fifth")
    normed, means = s.LayerNormalization("x", s.normal(3), outputs=2, name="sixth")
    with pytest.raises(ValueError) as refusal:
        s.load(x, normed, means, s.MatMul("x", s.normal(5, 5), name="seventh"))
    assert str(refusal.value).splitlines()[1:] == [
        "  node 'first' (Det): this operator is not implemented",
        "  node 'second' (LayerNormalization): its scale must be a constant",
        "  node 'third' (Cast): it is implemented only for constants and a mask from one input of integers",
        "  node 'fourth' (com.example.Special): this operator is not implemented",
        "  node 'fifth' (Hardmax): this operator is not implemented",
        f"  node 'sixth' (LayerNormalization): its output {means!r} is not implemented",
        "  node 'seventh' (MatMul): its result has no fixed shape: its inputs (4, 8, 3, 3), (5, 5) do not fit it, or it"
        " depends on their values",
    ]


@pytest.mark.parametrize(
    "output, message",
    [
        (lambda s, x: s.MatMul(x, np.full((4, 4), np.nan, np.float32)), "weights must be finite"),
        (lambda s, x: s.Gemm(x, s.normal(4, 4), s.normal(3)), r"C has the shape \(3,\)"),
        (lambda s, x: s.Gather(x, [2]), "index outside an axis of 2"),
        (lambda s, x: s.Gather(x, s.input("i", np.zeros(1, np.int64))), "indices must be constant"),
        (lambda s, x: s.Slice(x, [1], [1]), "must have from 1 to"),
        (lambda s, x: s.Expand(x, [2**20, 2**20, 2, 4]), "must have from 1 to"),
        (lambda s, x: s.Where(s.Greater(x, 0.0), x, 0.0), "only for constants and a mask"),
        (lambda s, x: s.Dropout(x, 0.5, True), "training mode"),
        (lambda s, x: s.Identity(s.input("i", np.zeros(1, np.int64))), "must hold floating-point numbers, not int64"),
        (lambda s, x: s.Attention(*[s.Reshape(x, [1, 1, 2, 4])] * 3, softcap=5.0), "softcap"),
    ],
)
def test_refusals(tmp_path, output, message):
    s = Sketch(tmp_path, 23)
    with pytest.raises(ValueError, match=message):
        s.load(output(s, s.input("x", s.normal(2, 4))))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8])
def test_a_run_has_the_files_own_types(s, dtype):
    x = s.Cast(s.input("x", s.rng.integers(0, 256, (3, 20)).astype(dtype)), to=TensorProto.FLOAT)
    s.check(s.Cast(s.linear(s.Sub(x, 128.0), 20, 30), to=TensorProto.FLOAT16), error=0.05)


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({}, "also needs the input 'x'"),
        ({"x": np.zeros((3, 20)), "y": 0}, "no input 'y', only 'x'"),
        ({"x": np.zeros((20, 3))}, r"must have the shape \(3, 20\), not \(20, 3\)"),
        ({"x": np.zeros((3, 20), np.uint8)}, "must hold floating-point numbers, not uint8"),
        (np.zeros((3, 20)), "must be a dict"),
    ],
)
def test_wrong_inputs(s, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        s.load(small(s)).run(inputs)


def test_importing_bwgmma_does_not_load_onnx():
    subprocess.run([sys.executable, "-c", "import bwgmma, sys; assert 'onnx' not in sys.modules"], check=True)
