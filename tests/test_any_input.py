"""Whatever a file holds, its reader gives the right value or a clear refusal, soon and in little memory."""

import csv
import functools
import io
import json
import struct
import time
import traceback
import tracemalloc
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import specimens
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from oracles import same_bits
from specimens import EDGES, JSON, damaged

import bwgmma
from bwgmma import checkpoints, files
from bwgmma.files import rows
from bwgmma.files.csv import TableOptions
from bwgmma.language import architecture
from bwgmma.language.source import Source
from bwgmma.language.steps import Project
from bwgmma.language.text import Tokenizer
from bwgmma.model.formats import BF16, E2M1, E4M3, E5M2, SCALE_DTYPE
from bwgmma.runner.elf import read_kernel
from bwgmma.runner.run import run_kernel

MOST_SECONDS, MOST_BYTES = 3, 48 << 20
X = np.arange(6, dtype="<f4").reshape(2, 3)
HEADER = {"descr": "<f4", "fortran_order": False, "shape": (2, 3)}
NPY = specimens.npy(HEADER, X.tobytes())
pytestmark = pytest.mark.usefixtures("command")


def cases(count):
    """So many in `make test`, and twenty times as many in `make test-long`."""

    def decorate(test):
        @pytest.mark.parametrize("times", [1, pytest.param(20, marks=pytest.mark.slow)])
        def run(times):
            settings(max_examples=count * times, suppress_health_check=list(HealthCheck))(test)()

        return run

    return decorate


def outcome(read, *arguments, **options):
    """The value, or None after a refusal: an error that the product raised itself, and no warning."""
    start = time.thread_time()
    tracemalloc.start()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return read(*arguments, **options)
    except (ValueError, TypeError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if not frame.line.startswith("raise") or Path(bwgmma.__file__).parent not in Path(frame.filename).parents:
            raise
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert not [str(each.message) for each in caught if each.category is not ResourceWarning]
        assert peak < MOST_BYTES and time.thread_time() - start < MOST_SECONDS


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
@example(specimens.npy(HEADER | {"fortran_order": "False"}, X.tobytes()))
@example(specimens.npy(HEADER | {"descr": None, "shape": (3,)}, X.tobytes()))
@example(specimens.npy(repr(HEADER).ljust(10_003), X.tobytes()[:-4]))
@example(specimens.npy(HEADER, X.tobytes(), version=4))
@example(specimens.npy("{'descr': '\\<f4', 1if 1else 2: 0}"))
@example(specimens.npy("(" * 5000))
def test_npy_is_what_numpy_reads(content):
    if (got := read("x.npy", content)) is not None:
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
    if (got := read("x.npz", content)) is not None:
        same_array(got, X)


def test_an_output_replaces_an_archive_that_cannot_be_opened():
    Path("x.npz").write_bytes(specimens.npz(NPY, extract_version=99))
    files.write("x.npz", X)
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
    if (got := read("x.safetensors", content)) is not None:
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
CHOICES |= {"missing": [-9.0], "empty_rows": ["skip", "keep"], "encoding": ["utf-16", "cp1252"]}
OPTIONS = st.lists(st.sampled_from([(key, each) for key in CHOICES for each in CHOICES[key]]), max_size=3).map(dict)


@cases(300)
@given(TEXTS, OPTIONS)
@example("1" * 60_000 + "x", {})
@example("1," * 9000 + "1\n" + ",\n" * 9000, {"empty_rows": "keep"})
@example("," * 70_000 + "1\n", {})
@example('1,"' + "2," * 70_000, {})
def test_any_text_gives_only_numbers_that_it_holds_in_their_order(text, options):
    if (got := read("x.csv", text, **options)) is not None:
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
    settled = {"delimiter": ",", "header_rows": 0, "label_columns": 0} | options | {"empty_rows": "skip"}
    with mock.patch.object(rows, "PIECE", piece):
        read("x.csv", text, **options)
        got = read("x.csv", text, **settled)
    # A long row of empty cells is one of missing values.
    if got is not None and (got != -9).any(axis=1).all():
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


@cases(300)
@given(damaged(specimens.elf()))
@example(specimens.elf([(n, 0, 0) for n in range(2000)], b"x" * 100_000))
@example(specimens.elf([(1, 0, 0)] * 1000, tables=1000))
@example(specimens.elf().replace(struct.pack("<2I", 8, 16), struct.pack("<2I", 2**29, 2**29)))
@example(specimens.elf().replace(struct.pack("<2I", specimens.CODE_AT, 52), struct.pack("<2I", 0x1_0001, 52)))
def test_a_kernel_is_what_its_headers_say(content):
    if (got := kernel(content)) is None:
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
def test_scales_that_are_taken_multiply_the_blocks_of_their_recipe(shape, code_type, scale_type, second, data):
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
    got = outcome(checkpoints.scaled_tensor, codes, scales, second)
    if got is None or got.codes.dtype.kind == "u" or got.codes.dtype.type is np.void:  # An option names that format.
        return
    values = got.codes.astype(float)
    if got.codes.shape != codes.shape:
        assert np.array_equal(values[..., ::2], codes.view(E2M1.dtype).astype(float)) and not values[..., 1::2].any()
    else:
        same_bits(got.codes, codes)
    each = scales.view(SCALE_DTYPE if second is None else E4M3.dtype) if scale_type == "u1" else scales
    each = each.astype(float).reshape(() if got.scales is None else (*each.shape, *[1] * (values.ndim - each.ndim)))
    block = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}.get(got.recipe, 128)
    for axis, count in enumerate(each.shape):
        if count not in (1, size := values.shape[axis]):
            assert count == -(-size // block)
            each = np.repeat(each, block, axis).take(range(size), axis)
    assert np.array_equal(got.dequantize(), values * each * (1 if second is None else second.item()))


def test_an_empty_tensor_of_fp4_pairs_has_twice_the_columns():
    got = checkpoints.scaled_tensor(np.zeros((0, 32), np.uint8), np.zeros((0, 2), SCALE_DTYPE))
    assert (got.recipe, got.codes.shape, bwgmma.pack(got.codes).shape) == ("mxfp4", (0, 64), (0, 32))


def logits(config, tensors, recipe="rowwise"):
    Path("config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    with open("model.safetensors", "wb") as file:
        file.write(tensors) if isinstance(tensors, bytes) else files.safetensors.write(file, tensors)
    model = outcome(lambda: bwgmma.LanguageModel(Source(Path()), recipe, "exact", progress=False))
    if model is None:
        return None
    scales = [step.scales for step in model.network.body if isinstance(step, Project)]
    assert all(np.isfinite(each).all() for each in (model.network.embedding, *scales))
    return model.logits([1, 8, 3][: model.positions])


@functools.cache
def usual_logits(family):
    return logits(*specimens.checkpoint(family))


FAMILIES = st.sampled_from(["llama", "mistral", "gpt2"])
KEYS = {key for keys in architecture.DEFAULTS.values() for key in keys} | {"head_dim", "n_inner", "eos_token_id"}
KEYS |= {"model_type", "layer_types", "rope_scaling", "rope_parameters", "quantization_config", "auto_map", "is_causal"}
INNER_KEYS = st.sampled_from(["rope_type", "type", "factor", "quant_method", "config_groups", "weights", "other"])
VALUES = JSON | st.dictionaries(INNER_KEYS, st.sampled_from(["llama3", "default", "fp8"]) | JSON, max_size=3)
# The values of these types ask for another computation with the same tensors.
MEANINGS = dict.fromkeys(["rms_norm_eps", "layer_norm_epsilon", "rope_theta"], (int, float))
MEANINGS |= {"sliding_window": (int,), "scale_attn_weights": (bool,), "n_head": (int,), "num_attention_heads": (int,)}


@cases(60)
@given(FAMILIES, st.sampled_from(sorted(KEYS)), VALUES)
@example("llama", "max_position_embeddings", 2**30)
@example("llama", "attention_bias", [None, []])
def test_a_value_without_a_meaning_in_config_json_changes_no_logit(family, key, value):
    config, tensors = specimens.checkpoint(family)
    if (got := logits(config | {key: value}, tensors)) is not None and type(value) not in MEANINGS.get(key, ()):
        same_bits(got, usual_logits(family)[: len(got)])


def test_a_configuration_is_checked_before_memory_is_taken_for_it():
    config, tensors = specimens.checkpoint("llama")
    assert logits(config | {"head_dim": 256, "max_position_embeddings": 2**30}, tensors) is None


@pytest.mark.parametrize("key", ["auto_map", "vocab_size"])
def test_values_that_are_nested_about_as_deep_as_python_reads_are_refused(key):
    config, tensors = specimens.checkpoint("llama")
    for depth in (*range(900, 1000, 2), 100_000):
        assert logits(json.dumps(config | {key: "?"}).replace('"?"', "[" * depth + "]" * depth), tensors) is None


@cases(30)
@given(FAMILIES, st.data())
def test_a_damaged_checkpoint_loads_or_is_refused(family, data):
    config, tensors = specimens.checkpoint(family)
    if data.draw(st.booleans()):
        got = logits(config, data.draw(damaged(safetensors.numpy.save(tensors))))
    else:
        got = logits(data.draw(damaged(json.dumps(config).encode())).decode(errors="replace"), tensors)
    assert got is None or (got.dtype, got.shape[1]) == (np.float32, 9)


@cases(40)
@given(FAMILIES, st.sampled_from(["rowwise", "tensor", "block128"]), st.data())
def test_tensors_of_any_size_and_type_load_or_are_refused(family, recipe, data):
    config, tensors = specimens.checkpoint(family)
    for name in data.draw(st.lists(st.sampled_from(sorted(tensors)), min_size=1, max_size=5, unique=True)):
        size = data.draw(st.sampled_from([0, 2.0**-140, 2.0**-120, 2.0**-70, 2.0**70, 2.0**120, 2.0**125]))
        if data.draw(st.booleans()):
            tensors[name] *= size
        elif tensors[name].ndim == 2 and "proj" in name:
            tensors[name], tensors[f"{name}_scale"] = tensors[name].astype(E4M3.dtype), np.float32([size])
        else:
            tensors[name] = tensors[name].astype(data.draw(st.sampled_from(["f8", "f2", BF16.dtype, "i1"])))
    got = logits(config, tensors, recipe)
    assert got is None or got.shape == (3, 9)


@cases(15)
@given(st.sampled_from([("input_layernorm", "qkv"), ("v_proj", "o")]), st.integers(-90, 90))
def test_a_power_of_two_that_the_next_layer_takes_back_changes_no_logit(layers, exponent):
    config, tensors = specimens.checkpoint("llama")
    first, letters = layers
    for name in tensors:
        is_next = any(f"attn.{letter}_proj" in name for letter in letters)
        tensors[name] = np.ldexp(tensors[name], exponent if first in name else -exponent * is_next)
    same_bits(logits(config, tensors), usual_logits("llama"))


@pytest.mark.parametrize(
    ("exponents", "because"),
    [
        ({"q_proj": -80, "k_proj": -80}, "weights of layers.0 are too large or too small"),
        ({"q_proj": 80, "k_proj": 80}, "weights of layers.0 are"),
        ({"v_proj": 120, "input_layernorm": 40, "q_proj": -40}, "weights of layers.0 are"),
        ({"v_proj": 100, "o_proj": 100}, "weights of layers.0 are"),
        ({"q_proj": 60, "k_proj": 60, "v_proj": 60, "input_layernorm": -140}, "weights of layers.0 are"),
        ({"embed_tokens": 128}, "embed_tokens.weight holds values beyond the range of BF16"),
    ],
)
def test_weights_beyond_what_scales_can_hold_are_refused_by_name(exponents, because):
    config, tensors = specimens.checkpoint("llama")
    for name, values in tensors.items():
        exponent = next((exponents[part] for part in exponents if part in name), 0)
        tensors[name] = np.ldexp(values.clip(-0.999, 0.999), exponent)
    assert logits(config, tensors) is None
    with pytest.raises(ValueError, match=because):
        bwgmma.load_model(Path())


TOKENIZER = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}}
TOKENIZER |= {"model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}}
LOST_TOKEN = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s", "type_id": 0}}], "pair": []}


@cases(50)
@given(damaged(json.dumps(TOKENIZER).encode()), damaged(b"{{ messages[0].content }}"))
@example(json.dumps(TOKENIZER).replace('"?"}', '"!"}').encode(), b"a")
@example(json.dumps(TOKENIZER | {"post_processor": LOST_TOKEN | {"special_tokens": {}}}).encode(), b"\xff")
def test_a_damaged_tokenizer_gives_ids_or_is_refused(content, template):
    pytest.importorskip("tokenizers")
    pytest.importorskip("jinja2.sandbox")
    Path("tokenizer.json").write_bytes(content)
    Path("chat_template.jinja").write_bytes(template)
    if tokenizer := outcome(Tokenizer, Source(Path())):
        for chat in (False, True):
            if ids := outcome(tokenizer.encode, "a b", chat=chat):
                assert set(ids) <= set(json.loads(content)["model"]["vocab"].values())
