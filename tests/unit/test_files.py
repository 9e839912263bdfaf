"""Each way of saving an array gives the same values, or a message that names the cause."""

import io
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from bwgmma import files
from bwgmma.model.formats import BF16, E4M3, E5M2
from tests.support import specimens
from tests.support.oracles import bits, same_bits

X = np.array([[1.5, -2.25, 0.125], [np.nan, -np.inf, 3.0]])
pytestmark = pytest.mark.usefixtures("command")


def write(name, content):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def npy(values, **options):
    buffer = io.BytesIO()
    np.save(buffer, values, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "stored",
    [X, np.asfortranarray(X), X.astype(">f4"), X.astype(np.float16), X.astype(BF16.dtype)],
    ids=["float64", "fortran", "big-endian", "float16", "bfloat16"],
)
def test_npy_and_npz(stored):
    np.save("x.npy", stored)
    np.savez_compressed("x.npz", other=X * 2, **{"layer/x": stored})
    for location in ("x.npy", "x.npz:layer/x"):
        np.testing.assert_array_equal(files.read(location).astype(float), X)


def test_npy_saved_from_fp8_arrays():
    e5m2, e4m3 = X.astype(E5M2.dtype), X.astype(E4M3.dtype)
    assert files.read(write("x.npy", npy(e5m2))).dtype == E5M2.dtype
    same_bits(files.read("x.npy"), e5m2)
    same_bits(files.read(write("x.npy", npy(e4m3))), e4m3)


@pytest.mark.parametrize("dtype", [np.float32, BF16.dtype, E4M3.dtype, E5M2.dtype, ml_dtypes.float8_e4m3fnuz])
def test_safetensors_keep_their_format(dtype):
    stored = X.astype(dtype)
    safetensors.numpy.save_file({"a": np.zeros(3), "h.0:w": stored}, "x.safetensors")
    specimens.write("y.safetensors", stored.T)
    for location, wanted in (("x.safetensors:h.0:w", stored), ("y.safetensors", stored.T)):
        assert files.read(location).dtype == stored.dtype
        same_bits(files.read(location), wanted)


def test_formats_that_numpy_lacks_are_written_as_codes():
    specimens.write("x.npy", X.astype(E5M2.dtype))
    specimens.write("x.npz:codes", X.astype(E5M2.dtype))
    for loaded in (np.load("x.npy"), np.load("x.npz")["codes"]):
        assert loaded.dtype == np.uint8
        same_bits(loaded, bits(X.astype(E5M2.dtype)))


@pytest.mark.parametrize("name", ["x.csv", "x.tsv"])
def test_csv_output_is_exact(rng, name):
    values = rng.normal(size=(3, 4)).astype(np.float32)
    specimens.write(name, values)
    np.testing.assert_array_equal(files.read(name), values)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2.25,0.125\nnan,-inf,3\n",
        "\ufeff1.5,-2.25,0.125\r\nNaN,-Inf,3",
        "1.5,-2.25,0.125\rNAN,-INFINITY,+3.\r",
        "a,b,c\n1.5, -2.25, 1.25E-1\n\nnan,-inf,3\n\n",
        "Weights, layer 3\n\nx;y;z\n1,5;-2,25;0,125\nnan;-inf;3\n",
        '"1,5","\u22122,25","0,125"\n"nan","-inf","3"\n',
        "1.5\t-2.25\t0.125\nnan\t-inf\t3\n",
        "# saved by numpy\n1.5  -2.25 0.125\n nan -inf 3\n",
        ",1.5,-2.25,0.125,\n,nan,-inf,3,\n",
        "Größe;b;c\n1.5;-2.25;0.125\nnan;-inf;3\n".encode("cp1252"),
    ],
)
def test_csv_as_people_save_it(text):
    np.testing.assert_array_equal(files.read(write("x.CSV", text)), X)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.csv", "", "is empty"),
        ("x.csv", "a,b\n", "no numbers"),
        ("x.csv", "1,2\n3\n", "line 2 has 1 values, but line 1 has 2"),
        ("x.csv", "1,x\n3,4\n", "line 1, column 2: 'x' is not a number"),
        ("x.csv", "1,,2\n3,4,5\n", "column 2: the cell is empty"),
        ("x.csv", "1,2\ntotal,\n", "line 2, column 1"),
        ("x.csv", "1_000,2\n", "not a number"),
        ("x.csv", "1.234;2,5\n", "one decimal mark"),
        ("x.csv", '"1,234",5\n', "fraction or thousands"),
        ("x.csv", "0,1,2\n0.5,1.5,2.5\n", "column numbers"),
        ("x.csv", "a,b,c\n1,2,\n", "'c' has a heading but no values"),
        ("x.csv", ",a,b\n7,1.5,2.5\n", "row labels"),
        ("x.csv", "1,2\n".encode("utf-16"), "not UTF-8"),
        ("x.npy", npy(X)[:-1], "cut short"),
        ("x.npy", npy(X)[:30], "header is damaged"),
        ("x.npy", npy(X) * 2, "more data follows"),
        ("x.npy", "1,2\n", "not in numpy's format"),
        ("x.npy", npy(np.array([{}], object), allow_pickle=True), "never loaded"),
        ("x.npy", npy(np.zeros(2, "f4,f4")), "records"),
        ("x.npy", npy(X).replace(b"(2, 3), }" + b" " * 12, b"(2000000, 3000000), }"), "past the limit"),
        ("x.npz", npy(X), "not an .npz"),
        ("x.safetensors", safetensors.numpy.save({"x": X})[:-1], "damaged"),
        ("x.safetensors", safetensors.numpy.save({"x": X, "y": X}), "name one as FILE:NAME \\(x, y\\)"),
        ("x.pt", "pickle", "is not a .npy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_bad_files_name_their_cause(name, content, cause):
    with pytest.raises(ValueError, match=cause):
        files.read(write(name, content))


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    specimens.write("x.npy", X)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ValueError, match="No space left"):
        specimens.write("x.npy", X * 2)
    assert os.listdir() == ["x.npy"]
    same_bits(np.load("x.npy"), X)


def test_writing_does_not_drop_other_arrays():
    np.savez("x.npz", a=X, b=X)
    with pytest.raises(ValueError, match="drop the other arrays"):
        specimens.write("x.npz:d", X)
