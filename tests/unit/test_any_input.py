"""Whatever a file holds, its reader gives the right value or a clear refusal, soon and in little memory."""

import csv
import io
import struct
import zipfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import bwgmma
from bwgmma import files
from bwgmma.checkpoints.scales import with_scales
from bwgmma.files import rows
from bwgmma.files.csv import TableOptions
from bwgmma.model.formats import BF16, E2M1, E4M3, E5M2, SCALE_DTYPE
from bwgmma.runner.elf import read_kernel
from bwgmma.runner.run import run_kernel
from tests.support import specimens
from tests.support.fuzzing import cases, is_accepted, outcome
from tests.support.oracles import same_bits
from tests.support.specimens import EDGES, JSON, damaged

X = np.arange(6, dtype="<f4").reshape(2, 3)
HEADER = {"descr": "<f4", "fortran_order": False, "shape": (2, 3)}
NPY = specimens.npy(HEADER, X.tobytes())
pytestmark = pytest.mark.usefixtures("command")


def read(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return outcome(files.read, name, table=TableOptions(**options))


def same_array(got, wanted):
    assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
NUMBERS = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()
ARRAYS = arrays.arrays(NUMBERS | arrays.boolean_dtypes(), SHAPES)


@cases(30)
@given(ARRAYS, st.booleans(), st.sampled_from([1, 2, 3]), st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
def test_any_saved_array_comes_back(values, is_transposed, version, method):
    values = values.T if is_transposed else values
    np.lib.format.write_array(buffer := io.BytesIO(), values, (version, 0))
    same_array(read("x.npy", buffer.getvalue()), values)
    same_array(read("x.npz", specimens.npz(buffer.getvalue(), method)), values)
    little = values.astype(values.dtype.newbyteorder("<"), order="C")
    same_array(read("x.safetensors", safetensors.numpy.save({"x": little})), little)


DESCRIPTIONS = st.sampled_from(
    ["<f4", ">i4", "f", "a4", "4u1", "<U1", "(3,)f4", "f4,", "V4", "<f3", "T", "V" + "9" * 30]
)
HEADERS = st.fixed_dictionaries(
    {
        "descr": st.just("<f4") | DESCRIPTIONS | JSON,
        "fortran_order": st.booleans() | JSON,
        "shape": st.just((2, 3)) | st.lists(st.sampled_from([*EDGES, -1, -6, 6, True]), max_size=3).map(tuple) | JSON,
    }
)


@cases(200)
@given(damaged(NPY) | st.builds(specimens.npy, HEADERS, st.sampled_from([X.tobytes(), b""])))
@example(NPY)
@example(specimens.npy(HEADER | {"fortran_order": "False"}, X.tobytes()))
@example(specimens.npy(HEADER | {"descr": None, "shape": (3,)}, X.tobytes()))
@example(specimens.npy(repr(HEADER).ljust(10_003), X.tobytes()[:-4]))
@example(specimens.npy(HEADER, X.tobytes(), version=4))
@example(specimens.npy("{'descr': '\\<f4', 1if 1else 2: 0}"))
@example(specimens.npy("(" * 5000))
def test_npy_is_what_numpy_reads(content):
    if is_accepted(got := read("x.npy", content)):
        # numpy knows neither type by its description.
        plain = content.replace(b"f1'", b"u1'") if got.dtype == E5M2.dtype else content
        wanted = np.load(io.BytesIO(plain))
        same_array(got.view(wanted.dtype) if got.dtype in (E5M2.dtype, BF16.dtype) else got, wanted)


HUGE = specimens.npy(HEADER | {"descr": "<f8", "shape": (2**28,)})
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
CLAIMS = st.dictionaries(st.sampled_from(["file_size", "compress_size", "header_offset"]), st.sampled_from(EDGES))


@cases(200)
@given(
    st.sampled_from(METHODS).flatmap(lambda method: damaged(specimens.npz(NPY, method)))
    | CLAIMS.map(lambda claims: specimens.npz(NPY, **claims))
)
@example(specimens.npz(HUGE, file_size=len(HUGE) + 2**31))
@example(specimens.npz(HUGE, zipfile.ZIP_DEFLATED, file_size=len(HUGE) + 2**31, compress_size=2**31))
@example(specimens.npz(NPY, zipfile.ZIP_LZMA).replace(b"]\0\0\x80\0", b"]\0\0\0\x7f"))
def test_a_damaged_archive_never_gives_other_values(content):
    if is_accepted(got := read("x.npz", content)):
        same_array(got, X)


def test_an_output_replaces_an_archive_that_cannot_be_opened():
    Path("x.npz").write_bytes(specimens.npz(NPY, extract_version=99))
    specimens.write("x.npz", X)
    same_array(files.read("x.npz"), X)


def test_an_archive_of_zeros_at_the_best_compression_is_read():
    np.savez_compressed("x.npz", x=np.zeros(1 << 24, np.uint8))
    assert not files.read("x.npz").any()


TENSOR = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
TYPES = {"F32": "<f4", "I32": "<i4", "U32": "<u4", "F16": "<f2", "U8": "u1", "BF16": BF16.dtype, "F4": E2M1.dtype}
SIZES = st.lists(st.sampled_from([*EDGES, 4, 6, 12, 24, 48]), max_size=3)
TENSORS = st.sampled_from([TENSOR, list(TENSOR.values())]) | st.fixed_dictionaries(
    {
        "dtype": st.sampled_from([*TYPES, "F6_E2M3", "C64", {"F32": None}]) | JSON,
        "shape": st.sampled_from([[6], [3, 4], [24], [16, 3], [32], [0, 2**63]]) | SIZES | JSON,
        "data_offsets": st.just([0, 24]) | SIZES,
    }
)
METADATA = st.none() | st.fixed_dictionaries({"bwgmma.format:x": st.sampled_from(["e3m2", "fp32"]) | JSON}) | JSON


@cases(200)
@given(
    damaged(specimens.safetensors({"x": TENSOR}, X.tobytes()))
    | st.builds(lambda x, more: specimens.safetensors({"x": x, "__metadata__": more}, X.tobytes()), TENSORS, METADATA)
)
@example(specimens.safetensors({"x": list(TENSOR.values())}, X.tobytes()))
@example(specimens.safetensors({"x": {"dtype": "F4", "shape": [16, 3], "data_offsets": [0, 24]}}, X.tobytes()))
def test_safetensors_are_what_the_library_reads(content):
    if is_accepted(got := read("x.safetensors", content)):
        [(_, wanted)] = safetensors.deserialize(content)
        data = np.frombuffer(wanted["data"], np.uint8)
        data = np.c_[data & 15, data >> 4] if wanted["dtype"] == "F4" else data
        is_named = b"e3m2" in content and wanted["dtype"] == "U8"
        dtype = ml_dtypes.float6_e3m2fn if is_named else TYPES[wanted["dtype"]]
        same_array(got, data.ravel().view(dtype).reshape(wanted["shape"]))


@st.composite
def tables(draw):
    """Text as a program would save it, the options that leave no question open, and its values."""
    values = draw(arrays.arrays(float, arrays.array_shapes(min_dims=2, max_dims=2, max_side=4)))
    values = np.tile(values, (1, draw(st.sampled_from([1] * 15 + [16_000 // values.shape[1]]))))[:3]
    delimiter, decimal = draw(st.sampled_from(",;\t |")), draw(st.sampled_from(".,"))
    headings, labels = draw(st.integers(0, 2)), draw(st.integers(0, 1))
    lines = [["name"] * (labels + values.shape[1])] * headings
    lines += [["a; b"] * labels + [repr(x).replace(".", decimal) for x in row] for row in values.tolist()]
    style = {"quoting": draw(st.integers(0, 1)), "lineterminator": draw(st.sampled_from(["\n", "\r\n", "\r"]))}
    csv.writer(text := io.StringIO(), delimiter=delimiter, **style).writerows(lines)
    options = {"delimiter": delimiter, "decimal": decimal, "header_rows": headings, "label_columns": labels}
    return text.getvalue(), options, values


@cases(25)
@given(tables())
def test_any_saved_table_comes_back(table):
    text, options, values = table
    got = read("x.csv", text, **options)
    same_bits(np.where(np.isnan(got), np.nan, got), np.where(np.isnan(values), np.nan, values))


WORDS = ["0", "1", "2", "7.5", "-3e2", "nan", "NA", "True", "x", "#", '"', '""', ".", "\u0663", "\0", "\x0c"]
TEXTS = st.lists(st.sampled_from([*WORDS, *",,,,;;\t \n\n\n\n\r"]), max_size=16).map("".join)
CHOICES = {"delimiter": ",; ", "decimal": ".,", "header_rows": [0, 1], "label_columns": [0, 1, 2, 10**30]}
CHOICES |= {"missing": [-9.0], "empty_rows": ["skip", "keep"], "comments": ["", "#"], "encoding": ["utf-16", "cp1252"]}
OPTIONS = st.lists(st.sampled_from([(key, each) for key in CHOICES for each in CHOICES[key]]), max_size=3).map(dict)


@cases(300)
@given(TEXTS, OPTIONS)
@example("1" * 60_000 + "x", {})
@example("1," * 9000 + "1\n" + ",\n" * 9000, {"empty_rows": "keep"})
@example("," * 70_000 + "1\n", {})
@example('1,"' + "2," * 70_000, {})
def test_any_text_gives_only_numbers_that_it_holds_in_their_order(text, options):
    if is_accepted(got := read("x.csv", text, **options)):
        assert got.ndim == 2 and got.size and got.dtype == float
        bare, at = text.replace('"', "").replace("True", "1"), 0
        for value in got[np.isfinite(got) & (got != -9)].tolist():
            spans = ((start, end) for end in range(at, len(bare) + 1) for start in range(max(at, end - 60), end))
            at = next(end for start, end in spans if number(bare[start:end]) == value)


@pytest.mark.parametrize("shift", range(6))
def test_a_long_row_is_not_cut_within_quotes(shift):
    row = "1" + "0" * shift + ',"2,5"' * 12_000
    assert read("x.csv", row, decimal=",", delimiter=",").tolist() == [[10**shift] + [2.5] * 12_000]


@cases(200)
@given(TEXTS, OPTIONS, st.integers(3, 6))
@example("x,y,z,7,8", {"label_columns": 3}, 4)
@example(",1234,5", {"missing": -9.0}, 4)
@example('"\n2,0"', {}, 3)
@example("1\n,07.5", {}, 4)
@example(",\tx\n,1,,", {}, 3)
def test_where_long_rows_are_cut_changes_no_value(text, options, piece):
    settled = (
        {"delimiter": ",", "header_rows": 0, "label_columns": 0, "comments": "#"} | options | {"empty_rows": "skip"}
    )
    with mock.patch.object(rows, "PIECE", piece):
        read("x.csv", text, **options)
        got = read("x.csv", text, **settled)
    # A long row of empty cells is one of missing values.
    if is_accepted(got) and (got != -9).any(axis=1).all():
        same_bits(got, read("x.csv", text, **settled))


def number(text):
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def kernel(content):
    Path("k.elf").write_bytes(content)
    return outcome(read_kernel, Path("k.elf"))


def test_the_specimen_kernel_is_read_and_runs():
    got = kernel(specimens.elf())
    out = range(specimens.VARIABLES_AT, specimens.VARIABLES_AT + 16)
    assert got.segments == [(got.symbol("main"), specimens.CODE), (out, specimens.VARIABLES)]
    assert got.symbol("out") == out and got.entry == specimens.CODE_AT
    result = run_kernel("k.elf", dump=["out"])
    assert (result.status, result.dumps) == (42, {"out": specimens.VARIABLES + bytes(8)})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(specimens.elf(tables=5000), "past the limit of 64 segments and 4,096 sections", id="sections"),
        pytest.param(specimens.elf([(n, 0, 0) for n in range(200)], b"x" * 9999), "symbols overlap", id="names"),
        pytest.param(specimens.elf()[:125], "it is cut short", id="short"),
    ],
)
def test_a_damaged_kernel_is_refused_with_the_cause(content, cause):
    Path("k.elf").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_kernel(Path("k.elf"))


@cases(300)
@given(damaged(specimens.elf()))
@example(specimens.elf())
@example(specimens.elf([(n, 0, 0) for n in range(2000)], b"x" * 100_000))
@example(specimens.elf([(1, 0, 0)] * 1000, tables=1000))
@example(specimens.elf().replace(struct.pack("<2I", 8, 16), struct.pack("<2I", 2**29, 2**29)))
@example(specimens.elf().replace(struct.pack("<2I", specimens.CODE_AT, 52), struct.pack("<2I", 0x1_0001, 52)))
def test_a_kernel_is_what_its_headers_say(content):
    if not is_accepted(got := kernel(content)):
        return
    entry, start, _, _, _, stride, count = struct.unpack_from("<4I3H", content, 24)
    headers = [struct.unpack_from("<6I", content, start + n * stride) for n in range(count)]
    loaded = [each[1:] for each in headers if each[0] == 1 and each[5]]
    assert got.entry == entry and not entry % 2 and loaded
    for (where, data), (offset, virtual, physical, stored, size) in zip(got.segments, loaded, strict=False):
        assert where.start == (physical if any(each[2] for each in loaded) or not entry else virtual)
        assert (len(where), len(data), data) == (size, stored, content[offset : offset + stored])
    for name in got.symbols:
        if where := outcome(got.symbol, name):
            assert struct.pack("<2I", where.start, len(where)) in content


SIDES = st.sampled_from([0, 1, 2, 16, 32, 33, 64, 128, 130, 256])
CODES = st.sampled_from([E4M3.dtype] * 4 + [E5M2.dtype, E2M1.dtype, "u1", "u1", "V1", "i1", "f4"])
SCALES = st.sampled_from(["f4"] * 4 + [SCALE_DTYPE, E4M3.dtype, BF16.dtype, "u1", "u1", "f8", "i4", "?", "c8"])
SECONDS = st.none() | st.sampled_from([np.float32([0.5]), np.array(2.0), np.ones(2), np.array(np.nan), np.array(True)])


@cases(200)
@given(st.lists(SIDES, max_size=2), CODES, SCALES, SECONDS, st.data())
def test_scales_that_are_taken_multiply_their_blocks(shape, code_type, scale_type, second, data):
    blocks = [data.draw(st.sampled_from([1, 1, 8, 16, 32, 128, 128, 1000])) for _ in shape]
    grid = [-(-size // block) for size, block in zip(shape, blocks, strict=True)]
    grid = data.draw(st.sampled_from([grid] * 5 + [grid[:-1], [1], [], [1, *grid]]))
    rng = np.random.default_rng(0)
    codes, scales = (
        rng.integers(0, 16, shape, np.uint8).view(code_type if code_type != "f4" else "i1"),
        2 ** rng.integers(0, 4, grid),
    )
    codes, scales = codes.astype("f4") if code_type == "f4" else codes, np.array(scales).astype(scale_type)
    if scale_type == "u1":
        scales = np.array(scales + np.uint8(110))
    if not is_accepted(got := outcome(with_scales, codes, scales, second)):
        return
    values = got.codes.astype(float)
    if got.codes.shape != codes.shape:
        assert np.array_equal(values[..., ::2], codes.view(E2M1.dtype).astype(float)) and not values[..., 1::2].any()
    else:
        same_bits(got.codes, codes)
    each = scales.view(SCALE_DTYPE if second is None else E4M3.dtype) if scale_type == "u1" else scales
    each = each.astype(float).reshape(() if each.size == 1 else (*each.shape, *[1] * (values.ndim - each.ndim)))
    for axis, count in enumerate(each.shape):
        if count not in (1, size := values.shape[axis]):
            block = next((1 << n for n in range(9) if -(-size >> n) == count), size // max(count, 1))
            each = np.repeat(each, block, axis).take(range(size), axis)
    wanted = values * each * (1 if second is None else second.item())
    assert np.array_equal(got.dequantize(), wanted)
    assert np.array_equal(got.T.dequantize(), wanted.T)
    assert got.recipe is None or np.array_equal(got.replace(blocks=None).dequantize(), wanted)


def test_an_empty_tensor_of_fp4_pairs_has_twice_the_columns():
    got = with_scales(np.zeros((0, 32), np.uint8), np.zeros((0, 2), SCALE_DTYPE))
    assert (got.recipe, got.codes.shape, bwgmma.pack(got.codes).shape) == ("mxfp4", (0, 64), (0, 32))
