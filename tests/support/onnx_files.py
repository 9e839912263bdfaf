"""Small ONNX files, and what other implementations make of them."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import bwgmma
from tests.support.programs import OnTileModel

# Compiling the programs takes most of a check's time.
ON_TILE = [pytest.param(False, id="model"), pytest.param(True, id="tile", marks=pytest.mark.slow)]


class Sketch:
    """`sketch.Add(x, array)` adds a node and returns its output's name. `inputs` has a value for each input."""

    def __init__(self, folder, opset=20, seed=0, on_tile=True):
        self.on_tile = on_tile
        self.path, self.opset, self.rng = folder / "net.onnx", opset, np.random.default_rng(seed)
        self.inputs, self.nodes, self.constants, self._numbers = {}, [], [], itertools.count()

    def normal(self, *shape, size=1.0):
        return (self.rng.standard_normal(shape) * size).astype(np.float32)

    def input(self, name, values):
        self.inputs[name] = values
        return name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, name=None, **attributes):
            names = [f"{operator}{next(self._numbers)}" for _ in range(outputs)]
            self.nodes.append(helper.make_node(operator, list(map(self._name, inputs)), names, name, **attributes))
            return names if outputs > 1 else names[0]

        return add

    def linear(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.normal(inputs, outputs, size=inputs**-0.5)), self.normal(outputs, size=0.2))

    def model(self, *outputs, open_axes=None):
        """`open_axes` maps an axis of all inputs to the name that takes the place of its size."""
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [(open_axes or {}).get(axis, size) for axis, size in enumerate(x.shape)],
            )
            for name, x in self.inputs.items()
        ]
        results = [helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", inputs, results, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=10))
        for output in model.graph.output:  # Where inference fails, the file must still declare something.
            output.type.tensor_type.elem_type = output.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
            output.type.tensor_type.shape.SetInParent()
        return model

    def save(self, *outputs, **options):
        onnx.save(self.model(*outputs, **options), self.path)
        return self.path

    def load(self, *outputs):
        return bwgmma.load_network(self.save(*outputs))

    def check(self, *outputs, error, by="reference"):
        """Holds the golden model to ONNX's reference evaluator or to onnxruntime, and the tile's model to its bits."""
        net, path = self.load(*outputs), str(self.path)
        found, other = net.run(self.inputs), ReferenceEvaluator(path) if by == "reference" else runtime(path)
        for name, expected in zip(outputs, other.run(None, self.inputs), strict=True):
            assert (found[name].shape, found[name].dtype) == (expected.shape, expected.dtype)
            assert relative_error(found[name], expected) <= error
        for name, values in net.run(self.inputs, OnTileModel()).items() if self.on_tile else ():
            assert values.tobytes() == found[name].tobytes()
        return net

    def _name(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        values = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(values, f"constant{next(self._numbers)}"))
        return self.constants[-1].name


def runtime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def relative_error(found, expected):
    expected = np.ravel(expected).astype(np.float64)
    return np.linalg.norm(np.ravel(found) - expected) / np.linalg.norm(expected)


def jobs_of(net):
    """The kinds of its operations. Those of one kind that one node has in a row, as a norm does, count once."""
    steps = ((operation.name, type(operation.job).__name__) for operation in net.graph.operations)
    return [kind for (_, kind), _ in itertools.groupby(steps)]


def spelt_out_layer_norm(s, x, width):
    centred = s.Sub(x, mean(s, x, -1))
    normed = s.Div(centred, s.Sqrt(s.Add(mean(s, s.Pow(centred, 2.0), -1), 1e-5)))
    return s.Add(s.Mul(normed, 1 + s.normal(width, size=0.2)), s.normal(width, size=0.2))


def mean(s, x, axis):
    return s.ReduceMean(x, [axis]) if s.opset >= 18 else s.ReduceMean(x, axes=[axis])


def spelt_out_gelu(s, x):
    return s.Mul(s.Mul(x, s.Add(s.Erf(s.Div(x, 2**0.5)), 1.0)), 0.5)


def spelt_out_attention(s, x, width, heads, bias=None):
    q, k, v = (s.Reshape(s.linear(x, width, width), [0, 0, heads, -1]) for _ in range(3))
    scores = s.MatMul(s.Transpose(q, perm=[0, 2, 1, 3]), s.Transpose(k, perm=[0, 2, 3, 1]))
    scores = s.Div(scores, (width / heads) ** 0.5)
    weights = s.Softmax(scores if bias is None else s.Add(scores, bias), axis=3)
    attended = s.Transpose(s.MatMul(weights, s.Transpose(v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return s.linear(s.Reshape(attended, [0, 0, width]), width, width)


def tiny_bert(s, batch=2, tokens=19, width=48, heads=3):
    """An encoder with its norms behind the residuals, as torch spells it in opset 11. Returns its output."""
    ids = s.input("input_ids", s.rng.integers(0, 50, (batch, tokens)))
    mask = s.input("attention_mask", (np.arange(tokens) < tokens - 5 * np.arange(batch)[:, None] - 2).astype(np.int64))
    visible = s.Cast(s.Reshape(mask, [0, 1, 1, -1]), to=onnx.TensorProto.FLOAT)
    bias = s.Mul(s.Sub(1.0, visible), np.finfo(np.float32).min)
    x = spelt_out_layer_norm(s, s.Add(s.Gather(s.normal(50, width), ids), s.normal(tokens, width)), width)
    x = spelt_out_layer_norm(s, s.Add(spelt_out_attention(s, x, width, heads, bias), x), width)
    inner = spelt_out_gelu(s, s.linear(x, width, 2 * width))
    return spelt_out_layer_norm(s, s.Add(s.linear(inner, 2 * width, width), x), width)


def tiny_vit(s, batch=2, width=32):
    """A class token before the patches, norms before the layers, and layer scales."""
    patches = s.Conv(s.input("pixels", s.normal(batch, 3, 12, 16)), s.normal(width, 3, 4, 4, size=0.15), strides=[4, 4])
    patches = s.Transpose(s.Reshape(patches, [0, width, -1]), perm=[0, 2, 1])
    x = s.Concat(s.Expand(s.normal(1, 1, width), [batch, 1, width]), patches, axis=1)
    x = s.Add(x, s.normal(1, 13, width))

    def norm(x):
        return s.LayerNormalization(x, 1 + s.normal(width, size=0.2), s.normal(width, size=0.2))

    x = s.Add(s.Mul(spelt_out_attention(s, norm(x), width, 2), s.normal(width)), x)
    x = s.Add(s.Mul(s.linear(s.Gelu(s.linear(norm(x), width, 80)), 80, width), s.normal(width)), x)
    return s.Gemm(s.Gather(norm(x), 0, axis=1), s.normal(10, width), s.normal(10), transB=1)


def tiny_speech_encoder(s, width=32):
    x = s.Gelu(s.Conv(s.input("features", s.normal(1, 10, 280)), s.normal(width, 10, 3, size=0.3), pads=[1, 1]))
    x = s.Gelu(s.Conv(x, s.normal(width, width, 3, size=0.2), s.normal(width), pads=[1, 1], strides=[2]))
    x = s.Add(s.Transpose(x, perm=[0, 2, 1]), s.normal(140, width))
    x = s.Add(x, spelt_out_attention(s, spelt_out_layer_norm(s, x, width), width, 1))
    return spelt_out_layer_norm(s, x, width)


def tiny_resnet(s, batch=2):
    def convolution(x, inputs, outputs, kernel, stride=1):
        weights = s.normal(outputs, inputs, kernel, kernel, size=inputs**-0.5 / kernel)
        y = s.Conv(x, weights, pads=[kernel // 2] * 4, strides=[stride] * 2)
        return s.BatchNormalization(y, *(1 + s.normal(outputs, size=0.2) for _ in range(4)))

    x = s.Relu(convolution(s.input("pixels", s.normal(batch, 3, 20, 20)), 3, 16, 7, 2))
    x = s.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = convolution(s.Relu(convolution(x, 16, 32, 3, 2)), 32, 32, 3)
    x = s.Relu(s.Add(y, convolution(x, 16, 32, 1, 2)))
    return s.Gemm(s.Flatten(s.GlobalAveragePool(x)), s.normal(10, 32), s.normal(10), transB=1)


def tiny_mobilenet(s, batch=2):
    """An inverted residual block with a depthwise convolution, and a gate that squeezes and excites."""
    x = s.Conv(s.input("pixels", s.normal(batch, 3, 12, 12)), s.normal(8, 3, 3, 3, size=0.3), strides=[2, 2])
    y = s.Clip(s.Conv(x, s.normal(24, 8, 1, 1), s.normal(24)), 0.0, 6.0)
    y = s.HardSwish(s.Conv(y, s.normal(24, 1, 3, 3, size=0.3), group=24, pads=[1] * 4))
    y = s.Mul(y, s.HardSigmoid(s.Conv(s.GlobalAveragePool(y), s.normal(24, 24, 1, 1, size=0.2))))
    x = s.Add(x, s.Conv(y, s.normal(8, 24, 1, 1, size=0.2)))
    return s.Gemm(s.Flatten(x), s.normal(200, 10))


TINY_NETWORKS = tiny_bert, tiny_vit, tiny_speech_encoder, tiny_resnet, tiny_mobilenet
