"""What we write can be read back, and destroys nothing."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import bwgmma
from bwgmma import files
from bwgmma.model.formats import CONVERTER_FORMATS
from tests.support import specimens

X = np.float32([[0.5, 1, 6, 4], [2, 3, 0, 1.5]])


@pytest.fixture(autouse=True)
def inputs(command):
    np.save("x.npy", X)
    np.save("eye.npy", np.eye(4, dtype=np.float32))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["y.safetensors", "y.npy", "y.npz", "y.csv"])
@pytest.mark.parametrize("fmt", [fmt.name for fmt in CONVERTER_FORMATS])
def test_every_output_reads_back(command, fmt, name, packed):
    command("convert", "x.npy", "--to", fmt, "-o", name, *["--packed"] * packed)
    says_its_format = name in ("y.safetensors", "y.npz") or (name == "y.csv" and not packed)
    told = [] if says_its_format else ["--from", fmt, *["--from-packed"] * packed]
    command("convert", name, *told, "--to", "fp32", "-o", "back.npy")
    np.testing.assert_array_equal(np.load("back.npy"), X)


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("--to e2m1 -o y.safetensors", "y.safetensors"),
        ("--to e3m2 -o y.safetensors", "y.safetensors"),
        ("--to e2m1 --packed -o y.safetensors", "y.safetensors"),
        ("--to e2m1 --packed -o y.npy", "y.npy --a-format e2m1 --a-packed"),
    ],
)
def test_narrow_codes_feed_gemm(command, written, read):
    command("convert", "x.npy", *written.split())
    command("gemm", *read.split(), "eye.npy", "-o", "d.npy")
    np.testing.assert_array_equal(np.load("d.npy"), X)


def test_packed_bytes_that_are_not_declared_name_the_option(command):
    command("convert", "x.npy", "--to", "e2m1", "--packed", "-o", "y.npy")
    command.refuses("gemm", "y.npy", "eye.npy", "--a-format", "e2m1", "-o", "d.npy", because="--a-packed")


def test_f4_has_its_low_nibble_first():
    header = json.dumps({"w": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}).encode()
    Path("w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\x21\xf7")
    assert files.read("w.safetensors").astype(float).tolist() == [0.5, 1, 6, -6]
    specimens.write("ours.safetensors", files.read("w.safetensors"))
    written = Path("ours.safetensors").read_bytes()
    assert b'"F4"' in written and b"[4]" in written and written.endswith(b"\x21\xf7")
    specimens.write("odd.safetensors", files.read("w.safetensors")[:3])
    assert files.read("odd.safetensors").astype(float).tolist() == [0.5, 1, 6]


def test_integers_and_halves_are_numbers(command):
    np.save("i.npy", np.int64([[1, 2], [3, 4]]))
    command("gemm", "i.npy", "i.npy", "-o", "d.npy")
    assert np.load("d.npy").tolist() == [[7, 10], [15, 22]]
    np.save("h.npy", X.astype(np.float16))
    command("attention", "h.npy", "h.npy", "h.npy", "-o", "half.npy")
    command("attention", "x.npy", "x.npy", "x.npy", "-o", "single.npy")
    np.testing.assert_array_equal(np.load("half.npy"), np.load("single.npy"))


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
def test_codes_and_scales_can_share_an_archive(command, name):
    for _ in range(2):
        command("convert", "x.npy", "--to", "e2m1", "--mx", name, "-o", name)
    for member, wanted in zip(("y", "scales"), bwgmma.quantize_mx(X, "e2m1"), strict=True):
        assert files.read(f"{name}:{member}").tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("convert x.npy --mx w.npy -o w.npy", "would both go there"),
        ("convert x.npy --mx w.npz:a -o ./w.npz:a", "would both go there"),
        ("convert x.npy --mx x.npy -o y.npy", "an input of another kind"),
        ("convert x.npy --mx link.npy -o y.npy", "an input of another kind"),
        ("convert x.npy --rounding stochastic --random r.npy -o r.npy", "an input of another kind"),
        ("attention x.npy x.npy x.npy --mask mask.npy -o mask.npy", "an input of another kind"),
        ("gemm x.npy eye.npy -o d.npy --backend verilator --trace d.npy", "would both go there"),
        ("gemm x.npy eye.npy -o d.npy --backend verilator --trace x.npy", "an input of another kind"),
        ("gemm both.npz:a both.npz:b -o both.npz", "drop the other arrays"),
        ("compile k.c -o k.c", "one of the sources"),
        ("compile k.c -o k.h", "replace a source"),
        ("convert x.npy --backend verilator --mx none/s.npy -o y.npy", "does not exist"),
        ("gemm x.npy eye.npy --backend verilator -o folder.npy", "it is a folder"),
        ("gemm x.npy eye.npy --backend verilator -o /proc/d.npy", "cannot write"),
        ("compile k.c -o /proc/k.elf", "cannot write"),
        ("verilog dot -o /proc/verilog", "cannot write"),
        ("vectors dot -o /proc/vectors", "cannot write"),
        ("sim --waves /proc/waves", "cannot write"),
    ],
)
def test_a_harmful_or_unwritable_output_is_refused_before_any_tool_runs(command, monkeypatch, words, cause):
    np.save("r.npy", np.zeros(X.shape, np.uint32))
    np.save("mask.npy", np.ones(2, bool))
    np.savez("both.npz", a=X, b=X.T)
    for name in ("k.c", "k.h"):
        Path(name).write_text("int main(void) { return 0; }")
    os.symlink("x.npy", "link.npy")
    os.mkdir("folder.npy")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("the work began"))
    command.refuses(*words.split(), because=cause)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_result_may_replace_its_operand_and_keeps_the_mode_and_the_link(command):
    os.chmod("x.npy", 0o640)
    os.symlink("x.npy", "link.npy")
    command("gemm", "x.npy", "eye.npy", "--scale", 2, "-o", "link.npy")
    assert os.stat("x.npy").st_mode & 0o777 == 0o640 and Path("link.npy").is_symlink()
    np.testing.assert_array_equal(np.load("x.npy"), 2 * X)
