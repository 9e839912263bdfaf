"""Tiny whole networks of each kind, against onnxruntime."""

import numpy as np
import onnx
import pytest

from tests.support.onnx_files import TINY_NETWORKS, Sketch, jobs_of, relative_error, runtime, tiny_bert


@pytest.mark.parametrize("network", TINY_NETWORKS)
def test_it_agrees_with_onnxruntime_and_no_sample_depends_on_another(tmp_path, network):
    s = Sketch(tmp_path, 11 if network is tiny_bert else 20)
    net = s.check(y := network(s), error=0.08, by="onnxruntime")
    changed = {name: x.copy() for name, x in s.inputs.items()}
    for x in changed.values():
        x[1:] = 1 if x.dtype.kind == "i" else np.nan
    assert np.array_equal(net.run(changed)[y][0], net.run(s.inputs)[y][0])


def test_an_encoders_layer_needs_no_quantisation_and_padding_changes_no_other_token(tmp_path):
    s = Sketch(tmp_path, 11)
    net = s.load(y := tiny_bert(s, batch=1))
    assert jobs_of(net)[2:] == ["Linear", "Attention", "Linear", "Elementwise", "Linear", "Linear", "Elementwise"]
    is_token = s.inputs["attention_mask"] == 1
    other_padding = s.inputs | {"input_ids": np.where(is_token, s.inputs["input_ids"], 49)}
    assert np.array_equal(net.run(s.inputs)[y][is_token], net.run(other_padding)[y][is_token])
    with pytest.raises(ValueError, match="'attention_mask' must hold values from 0 to 1, not 2"):
        net.run(s.inputs | {"attention_mask": s.inputs["attention_mask"] * 2})


@pytest.mark.parametrize("network", TINY_NETWORKS)
def test_each_traced_tensor_is_the_files_tensor_of_that_name(tmp_path, network):
    s = Sketch(tmp_path)
    traced = s.load(network(s)).trace(s.inputs)
    onnx.save(s.model(*traced), s.path)
    assert len(traced) >= 4
    for found, expected in zip(traced.values(), runtime(s.path).run(None, s.inputs), strict=True):
        assert found.shape == expected.shape and relative_error(found, expected) < 0.1
