"""What is hidden has no effect, what is not finite stays so, and reports say both."""

from pathlib import Path

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import E4M3, E5M2
from tests.support.oracles import same_bits


@pytest.mark.parametrize("junk", [np.nan, np.inf, -57344])
@pytest.mark.parametrize("causal", [False, True])
def test_hidden_keys_may_hold_anything(rng, junk, causal):
    q, k, v = rng.normal(size=(3, 2, 70, 8)).astype(E5M2.dtype)
    mask = rng.random((2, 70, 70)) < 0.1
    mask[0, :, 3] = mask[1, :, 40] = mask[:, 60:, 60] = False
    mask[:, 0, 60] = True
    wanted, hidden = bwgmma.attention(q, k, v, mask=mask, causal=causal), ~(np.tril(mask) if causal else mask).any(1)
    k[hidden] = v[hidden] = junk
    same_bits(bwgmma.attention(q, k, v, mask=mask, causal=causal), wanted)


@pytest.mark.parametrize("junk", [np.nan, 1e30])
def test_hidden_keys_have_no_say_in_the_commands_scales(command, rng, junk):
    q, k, v = rng.normal(size=(3, 4, 8))
    Path("mask.csv").write_text("True,False,True,True\n")
    reports = []
    for name in ("clean", "dirty"):
        np.savez("h.npz", q=q, k=k, v=v)
        inputs = ("h.npz:q", "h.npz:k", "h.npz:v", "--mask", "mask.csv")
        reports.append(command.json("attention", *inputs, "-o", f"{name}.npy")["relative_error"])
        k[1] = v[1] = junk
    same_bits(np.load("dirty.npy"), np.load("clean.npy"))
    assert 0 < reports[0] == reports[1] < 0.1


def test_a_key_vanishes_only_at_2_to_the_minus_18_of_the_largest_in_its_own_block():
    def share_of_second(gap, block):
        k, v = (np.array(each, E4M3.dtype) for each in ([[0], [-gap]], [[0], [1]]))
        return bwgmma.attention(np.ones((1, 1), E4M3.dtype), k, v, scale=1.0, block=block).item()

    assert share_of_second(12, block=2) > 0 == share_of_second(13, block=2)
    assert share_of_second(20, block=1) == pytest.approx(np.exp(-20), rel=2**-3)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("fmt", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "e4m3fnuz"])
def test_a_special_value_survives_block_scales(fmt, special):
    a, a_scales = bwgmma.quantize_mx(np.float32([[special] + [1] * 31, [1] * 32]), fmt)
    b, b_scales = bwgmma.quantize_mx(np.full((32, 1), 2**-10, np.float32), fmt, axis=0)
    d = bwgmma.gemm(a, b, a_scales=a_scales, b_scales=b_scales)
    assert not np.isfinite(d[0]) and d[1] == 2**-5


def test_a_format_without_special_values_does_not_swallow_one():
    x = np.float32([[np.inf]])
    with pytest.raises(ValueError, match="Inf or NaN"):
        bwgmma.gemm(x, x, a_format="e2m1", b_format="e2m1")
    with pytest.raises(ValueError, match="Inf or NaN"):
        bwgmma.quantize(x, "e2m1")


@pytest.mark.parametrize("text", ["inf\n", "nan,1.0\n1.0,1.0\n"])
def test_a_report_counts_results_that_are_not_finite(command, text):
    Path("a.csv").write_text(text)
    report = command.json("gemm", "a.csv", "a.csv", "-o", "d.npy")
    assert report["not_finite"] == np.isnan(np.load("d.npy")).sum() > 0 and "warning" in command.err
    assert report["relative_error"] is report["max_abs_error"] is report["accumulation_error"] is None


def test_a_report_counts_rows_that_saw_no_key(command):
    np.savez("h.npz", x=np.ones((3, 2), np.float32), short=np.ones((2, 2)), mask=np.zeros((3, 3), bool))
    report = command.json("attention", *["h.npz:x"] * 3, "--mask", "h.npz:mask", "-o", "o.npy")
    assert report["rows_without_keys"] == 3 and report["relative_error"] is None
    report = command.json("attention", "h.npz:x", "h.npz:short", "h.npz:short", "--causal", "-o", "o.npy")
    assert report["rows_without_keys"] == 1 and "1 of 3 rows saw no key" in command.err


def test_softmax_counts_rows_without_a_sum(command):
    Path("s.csv").write_text("nan,1.0\n-inf,-inf\n")
    report = command.json("softmax", "s.csv", "-o", "p.npy")
    assert (report["nan_rows"], report["empty_rows"], report["max_sum_error"]) == (1, 1, None)
    assert command.err.count("warning") == 2
