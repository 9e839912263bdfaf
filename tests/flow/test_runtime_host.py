"""The C runtime compiled for this machine: beside the tile's model, and with seeded damage under the sanitisers."""

import ctypes
import shutil

import numpy as np
import pytest

import bwgmma
from bwgmma.images.format import DTYPES, TYPE_CODES
from bwgmma.model.formats import BF16
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.registers import HAS_PRODUCT_ROWS, HAS_W4
from tests.support import images
from tests.support.driver import needs_gcc, printed_on_the_host
from tests.support.images import FOREVER, OnTheHost, bits_of, language_model, released, steps_of
from tests.support.onnx_files import TINY_NETWORKS, Sketch

SANITISED = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")

pytestmark = needs_gcc


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return images.runtime_library(tmp_path_factory.mktemp("runtime"))


def loaded(library, content, **options):
    runtime = OnTheHost(library, content, **options)
    assert runtime.loaded() == 0, runtime.reason
    return runtime


@pytest.mark.parametrize("name", ["network", "language_model", "w4_language_model"])
def test_seeded_damage_is_refused_before_the_tile_starts(name, tmp_path):
    shutil.copy(released(name)[0], tmp_path / "image.bwg")
    assert int(printed_on_the_host(tmp_path, "damage.c", *SANITISED)) > 2000


@pytest.mark.parametrize("offset", [0, 4080])
def test_released_images_run_wherever_they_lie_and_never_change(library, offset):
    path, arrays = released("network")
    network, runtime = bwgmma.load_network(path), loaded(library, path.read_bytes(), offset=offset)
    outputs = runtime.infer(network, {port.name: arrays[port.name] for port in network.inputs})
    assert bits_of(outputs) == bits_of({name: arrays[name] for name in outputs})
    assert runtime.memory.read(runtime.image_at, len(runtime.content)).tobytes() == runtime.content

    for path, arrays in map(released, ("language_model", "w4_language_model")):
        found = loaded(library, path.read_bytes(), offset=offset).generate(arrays["prompt"], len(arrays["tokens"]))
        assert found == list(zip(arrays["tokens"], map(bytes, arrays["logits"]), strict=True))


def of_other_types(s):
    """A mask of bytes, a lookup from the end, and an output that is read across its rows."""
    x = s.Cast(s.input("bytes", s.rng.integers(0, 256, (3, 5), np.uint8)), to=1)
    x = s.Add(x, s.Cast(s.input("doubles", s.normal(3, 5).astype(np.float64)), to=1))
    x = s.Add(x, s.Gather(s.normal(9, 5), s.input("ids", np.array([-9, 8, -1], np.int32))))
    is_seen = s.Cast(s.input("mask", np.array([[0, 0, 1, 1, 0]], np.int8)), to=9)
    return s.Cast(s.Transpose(s.Add(x, s.Where(is_seen, 0.0, -3.0))), to=10)


@pytest.mark.parametrize("make", [of_other_types, *(pytest.param(x, marks=pytest.mark.slow) for x in TINY_NETWORKS)])
def test_a_network_has_the_golden_models_bits(library, make, tmp_path):
    network = (s := Sketch(tmp_path)).load(make(s))
    runtime = loaded(library, network.image().content, offset=16)
    assert bits_of(runtime.infer(network, s.inputs)) == bits_of(network.run(s.inputs))


def with_ties(tensors):
    tensors["embed_tokens.weight"] = tensors["embed_tokens.weight"][np.arange(150) % 40]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"vocabulary": 150, "change": with_ties, "settings": {"repetition_penalty": 1.7}}),
        ("gpt2", {"vocabulary": 9, "width": 30}),
        pytest.param("llama", {"vocabulary": 37, "width": 72, "is_w4": True}, marks=pytest.mark.slow),
        pytest.param("llama", {"recipe": "block128", "width": 136, "vocabulary": 131}, marks=pytest.mark.slow),
    ],
)
def test_a_language_model_has_its_bits_and_tokens_up_to_the_context(library, family, options, tmp_path, rng):
    model, text = language_model(tmp_path, family, **options), rng.integers(0, 9, 40).tolist()
    runtime = loaded(library, model.image(40).content)
    for length, count in ((1, 6), (35, 6)):
        assert runtime.rewind(0) == 0
        assert runtime.generate(text[:length], count) == steps_of(model.passes(text[:length], count, stop=()))
    assert runtime.add(1) == images.CONTEXT_FULL
    assert runtime.rewind(3) == 0 == runtime.run(FOREVER)
    assert runtime.logits().tobytes() == model.logits(text[:3])[-1].tobytes()


def test_it_says_when_a_token_ends_the_text_and_when_the_logits_are_nan(library, tmp_path):
    [token] = language_model(tmp_path).generate([1], 1)
    for end in (token, token + 1):
        runtime = loaded(library, language_model(tmp_path, eos_token_id=end).image(2).content)
        assert runtime.generate([1], 1)[0][0] == token and runtime.field("is_end") == (end == token)
    model = language_model(tmp_path)
    model.network.head.projections[0].codes[20] = 0x7F
    runtime = loaded(library, model.image(2).content)
    assert (runtime.add(1), runtime.run(FOREVER)) == (0, images.NOT_A_NUMBER)


def test_wrong_calls_are_refused_and_start_nothing(library):
    path, arrays = released("network")
    runtime, ids = OnTheHost(library, path.read_bytes()), arrays["input_ids"]
    assert runtime.run(FOREVER) == images.VALUE and runtime.reason == "no image is loaded"
    assert runtime.loaded(work_bytes=runtime.work_bytes - 1) == images.VALUE and "too small" in runtime.reason
    assert runtime.loaded(work_at=runtime.work_at - 32) == images.VALUE and "overlaps" in runtime.reason
    assert runtime.loaded(work_at=runtime.work_at + 8) == images.MISALIGNED
    assert runtime.loaded(work_at=0xFEFF_F000) == images.RANGE
    assert runtime.loaded() == 0
    for name, values in (("input_id", ids), ("input_ids", ids[:, 1:]), ("input_ids", ids + 2**32)):
        assert runtime.copy("set_input", name, np.ascontiguousarray(values)) == images.VALUE
    assert runtime.copy("set_input", "input_ids", ids) == 0
    assert runtime.run(FOREVER) == images.VALUE and runtime.reason == "an input has not been set"
    assert runtime.copy("get_output", "scores", arrays["scores"]) == images.VALUE == runtime.add(1)
    assert runtime.starts == 0


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"tmem_kib": 64}, "TMEM"),
        ({"vector": False}, "vector"),
        ({"dot": bwgmma.DotConfig(("e4m3",), "h100")}, "exact"),
    ],
)
def test_another_tile_or_an_unknown_section_is_refused(library, options, word):
    content = released("network")[0].read_bytes()
    runtime = OnTheHost(library, content, tile=bwgmma.TileConfig(**options))
    assert runtime.loaded() == images.OTHER_TILE and word in runtime.reason
    for name, cause in (("next", 0), ("Next", images.NEWER)):
        assert OnTheHost(library, images.with_section_renamed(content, "grph", name)).loaded() == cause


def test_an_older_tile_takes_only_the_images_that_were_made_for_it(library, tmp_path):
    old, w4 = (released(name)[0].read_bytes() for name in ("language_model", "w4_language_model"))
    new = language_model(tmp_path).image(2).content
    assert OnTheHost(library, old, lacks=HAS_W4 | HAS_PRODUCT_ROWS).loaded() == 0
    assert OnTheHost(library, new, lacks=HAS_W4).loaded() == 0
    for content, bit, cause in ((w4, HAS_W4, "four-bit weights"), (new, HAS_PRODUCT_ROWS, "newer instructions")):
        runtime = OnTheHost(library, content, lacks=bit)
        assert runtime.loaded() == images.OTHER_TILE and cause in runtime.reason


def test_the_ways_back_from_a_hung_bus_and_from_a_restart_of_the_cpu(library):
    path, arrays = released("language_model")
    runtime, wanted = loaded(library, path.read_bytes()), arrays["logits"][0].tobytes()
    runtime.tile.words_at_once = 50
    assert runtime.add(*arrays["prompt"]) == 0 and runtime.run(ctypes.c_uint64(10)) == images.TIMED_OUT
    runtime.hangs = True
    assert runtime.complete(ctypes.c_uint64(100)) == runtime.driver("finish_within", 100) == images.TIMED_OUT
    assert runtime.cancel(100) == images.TIMED_OUT and runtime.begin() == images.RUNNING
    runtime.tile, runtime.hangs = TileModel(runtime.tile.config, runtime.memory), False  # A reset.
    assert runtime.cancel(100) == 0 and runtime.complete(FOREVER) == images.STOPPED
    assert runtime.run(FOREVER) == 0 and runtime.logits().tobytes() == wanted

    runtime.tile.words_at_once = 50
    assert runtime.rewind(1) == 0 == runtime.begin()
    assert runtime.loaded() == images.RUNNING
    assert runtime.driver("stop_within", 1000) == images.STOPPED and runtime.loaded() == 0
    runtime.tile.words_at_once = 1 << 20
    assert runtime.generate(arrays["prompt"], 1)[0][1] == wanted


def edges(rng, dtype):
    """Random bits, of which half end in a run of zeros or ones, as ties and their neighbours do."""
    bits = np.frombuffer(rng.bytes(8 << 16), np.uint64) >> rng.integers(0, 2, 1 << 16, np.uint64)
    runs = (np.uint64(1) << rng.integers(0, 60, 1 << 16, np.uint64)) - np.uint64(1)
    bits = np.concatenate([bits, bits & ~runs, bits | runs, runs, runs + np.uint64(1)])
    values = bits.astype(f"u{dtype.itemsize}").view(dtype)
    if dtype == np.float64:  # Few of those are within FP32's range.
        values = np.append(values, np.ldexp(np.frexp(values[: 1 << 17])[0], rng.integers(-155, 131, 1 << 17)))
    return values


@pytest.mark.parametrize("source", [each for code, each in DTYPES.items() if code not in (9, 17)], ids=str)
def test_its_conversions_are_numpys(library, source, rng):
    with np.errstate(all="ignore"):
        values = edges(rng, source)
        for target in map(np.dtype, (np.float32, BF16.dtype, np.float16, np.float64)):
            found, wanted = np.zeros(len(values), target), values.astype(np.float32).astype(target)
            arrays = [(ctypes.c_void_p(x.ctypes.data), TYPE_CODES[x.dtype]) for x in (values, found)]
            ctypes.CDLL(str(library)).convert_all(*arrays[0], *arrays[1], len(values))
            is_nan = np.isnan(wanted)
            assert np.isnan(found[is_nan]).all() and found[~is_nan].tobytes() == wanted[~is_nan].tobytes()


def test_its_penalty_is_numpys(library, rng):
    logits = edges(rng, np.dtype(np.float32))
    logits = logits[(np.abs(logits) >= np.finfo(np.float32).tiny) | (logits == 0)]  # The tile makes no subnormals.
    penalties = (1 + np.exp(rng.normal(0, 6, len(logits)))).astype(np.float32)
    with np.errstate(all="ignore"):
        wanted = np.where(logits < 0, logits * penalties, logits / penalties)
    ctypes.CDLL(str(library)).penalise_all(*(ctypes.c_void_p(x.ctypes.data) for x in (logits, penalties)), len(logits))
    assert logits.tobytes() == wanted.tobytes()
