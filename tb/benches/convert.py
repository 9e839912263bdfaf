"""Random and directed cases for the converter. Every setting changes from each transfer to the next."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bwgmma.model import convert as model
from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import BF16, BY_PORT_CODE, E4M3, FP32, FP64, PORT_CODE_BITS, SCALE_BIAS, SCALE_BLOCK, Format
from bwgmma.model.matrices import pack, pad
from bwgmma.model.modes import BlockScaling, Rounding, Saturate
from bwgmma.model.rounding import decode
from bwgmma.model.threefry import random_words
from bwgmma.tb.benches.bench import Index, Run, show
from bwgmma.tb.benches.bit_patterns import exact_codes, grid, in_every_lane, infinite_codes, nan_codes
from bwgmma.tb.benches.convert_edges import directed_conversions, ties
from bwgmma.tb.benches.dot_cases import random_scales
from bwgmma.tb.benches.generator_cases import long_carries
from bwgmma.tb.sim.operations import run_convert_words
from bwgmma.tb.sim.simulation import Simulation

SPECIAL = [0, 1, 0x007F_FFFF, 0x0080_0000, 0x7F70_0002, 0x7F7F_FFFF, 0x7F80_0000, 0x7F80_0001, 0x7FFF_FFFF]
Fields = dict[str, np.ndarray]


def hard_inputs(rng: np.random.Generator, fmt: Format, *shape: int) -> np.ndarray:
    """float32 values on and beside the format's codes and ties, in its range, anywhere, and special."""
    levels = np.append(decode(np.arange(fmt.largest_code + 1), fmt), 2.0 ** (fmt.max_exponent + 1))
    below = np.where(
        rng.random(shape) < 0.2, rng.choice([0, fmt.largest_code], shape), rng.integers(0, len(levels) - 1, shape)
    )
    part = np.choose(
        rng.integers(0, 4, shape),
        [np.zeros(shape), np.full(shape, 0.5), 1 - 2.0 ** -rng.integers(1, 12, shape), rng.random(shape)],
    )
    near = np.minimum(levels[below] + part * np.diff(levels)[below], FP32.largest).astype(np.float32).view(np.uint32)
    in_range = (2 ** rng.uniform(fmt.tiny_exponent - 26, min(fmt.max_exponent + 3, FP32.max_exponent), shape)).astype(
        np.float32
    )
    kinds = [
        near + rng.choice([0, 0, 1, 2**32 - 1], shape).astype(np.uint32),
        in_range.view(np.uint32),
        rng.integers(0, 2**32, shape, np.uint32),
        rng.choice(np.array(SPECIAL, np.uint32), shape),
    ]
    magnitude = np.choose(rng.choice(4, shape, p=[0.6, 0.25, 0.08, 0.07]), kinds)
    return (magnitude ^ (rng.random(shape) < 0.3) * np.uint32(FP32.sign_mask)).view(np.float32)


def hard_words(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """Random words, many of them just enough or just too little to carry into `x`'s last kept place."""
    threshold = -(x.view(np.uint32) << rng.integers(9, 13, x.shape).astype(np.uint32))
    edges = rng.choice(np.array([0, 0xFFF, 0x1000, 2**31 - 1, 2**31, 2**32 - 1], np.uint32), x.shape)
    kinds = [rng.integers(0, 2**32, x.shape, np.uint32), threshold, threshold - np.uint32(1), edges]
    return np.choose(rng.integers(0, len(kinds), x.shape), kinds)


def _source_codes(rng: np.random.Generator, source: Format, fmt: Format, *shape: int) -> np.ndarray:
    if source == FP32:
        return hard_inputs(rng, fmt if fmt != FP32 else BF16, *shape).view(np.uint32)
    return rng.integers(0, 2**source.bits, shape, np.uint32)


def random_requests(rng: np.random.Generator, config: ConvertConfig, count: int) -> tuple[np.ndarray, Fields]:
    """A few of them ask for what the build lacks."""
    shape = (count, config.lanes)
    # An MX block keeps one source and format, so those change from one block to the next.
    transfers = SCALE_BLOCK // config.lanes if config.scales else 1
    assert count % transfers == 0

    def blockwise(choices: int) -> np.ndarray:
        return np.repeat(rng.integers(0, choices, count // transfers), transfers)

    def seldom(rare: np.ndarray, usual: np.ndarray) -> np.ndarray:
        return np.where((rng.random(count) < 0.02) & (mx == 0), rare, usual)

    sources = [*config.sources, *[FP32] * (len(config.sources) // 2 if FP32 in config.sources else 0)]
    pairs = [(source, fmt) for source in sources for fmt in config.formats]
    choice, x = blockwise(len(pairs)), np.zeros(shape, np.uint32)
    mx = blockwise(6) % 5 % 3 * (blockwise(2) & config.scales)
    rounding = np.zeros(count, int)
    for n, (source, fmt) in enumerate(pairs):
        rows = np.flatnonzero(choice == n)
        x[rows] = _source_codes(rng, source, fmt, len(rows), config.lanes)
        rounding[rows] = rng.choice(config.roundings_to(fmt), len(rows))
    source_codes, codes = np.array([[each.port_code for each in pair] for pair in pairs])[choice].T
    fields = {
        "random": hard_words(rng, x),
        "dest": rng.integers(0, 2**32, shape, np.uint32),
        "format": seldom(rng.integers(0, 2**PORT_CODE_BITS, count), codes),
        "rounding": seldom(rng.integers(0, len(Rounding), count), rounding),
        "saturate": seldom(rng.integers(0, 4, count), rng.integers(0, len(Saturate), count)),
        "neg": rng.random(count) < 0.2,
        "abs": rng.random(count) < 0.2,
        "byte_sel": rng.integers(0, 4, count),
    }
    if config.generator:
        index = rng.integers(0, 2**64, count, np.uint64) >> rng.choice(np.array([0, 31, 56], np.uint64), count)
        fields["seeded"] = rng.random(count) < 0.3
        fields["seed"] = rng.integers(0, 2**32, count, np.uint32)
        fields["index"] = seldom(index, index - index % np.uint64(config.lanes))
    if len(config.sources) > 1:
        fields["source"] = seldom(rng.integers(FP64.port_code, 2**PORT_CODE_BITS, count), source_codes)
    if config.scales:
        scales = random_scales(rng, *shape).view(np.uint8)
        fields |= {"scale": np.where(rng.random((count, 1)) < 0.5, SCALE_BIAS, scales), "mx": mx}
    if config.packing:
        fields["packed"] = rng.random(count) < 0.3
    return x, fields


def generator_requests(rng: np.random.Generator, config: ConvertConfig, count: int) -> tuple[np.ndarray, Fields]:
    """Seeded, with each input on the edge that its random word just reaches or just misses, so every bit shows."""
    fmt = min(config.formats, key=lambda each: each.frac_bits)
    seeds, indices = long_carries(rng, count)
    indices -= indices % np.uint64(config.lanes)
    words = np.array(
        [random_words(int(seed), int(index), config.lanes) for seed, index in zip(seeds, indices, strict=True)]
    )
    lost_bits = FP32.frac_bits - fmt.frac_bits
    x = np.float32(2).view(np.uint32) - (words >> 32 - lost_bits) - rng.integers(0, 2, words.shape, np.uint32)
    settings = {"format": fmt.port_code, "rounding": Rounding.STOCHASTIC, "seeded": 1}
    fields = random_requests(rng, config, count)[1] | {name: np.full(count, value) for name, value in settings.items()}
    return x, fields | {"seed": seeds, "index": indices}


def directed_requests(config: ConvertConfig) -> tuple[np.ndarray, Fields]:
    """Every directed case of every source, target and mode of the build, in every lane."""
    parts = []
    for source, fmt in itertools.product(config.sources, config.formats):
        pair = {"source": source.port_code, "format": fmt.port_code}
        for rounding in config.roundings_to(fmt):
            x, random = directed_conversions(fmt, rounding, source)
            # Saturation only matters from the largest number on. Below it, the modes take turns.
            is_large = ~(np.abs(decode(x, source)) < fmt.largest)
            for chosen, saturate in ((~is_large, None), *((is_large, mode) for mode in Saturate)):
                order = np.flatnonzero(chosen)[in_every_lane(chosen.sum(), config.lanes)]
                modes = np.arange(len(order)) % len(Saturate) if saturate is None else saturate
                parts.append({"x": x[order], "random": random[order], "rounding": rounding, "saturate": modes, **pair})
        if config.scales and Rounding.NEAREST_EVEN in config.roundings:
            parts += [each | pair for each in _scaled_cases(config.lanes, source, fmt)]
    x = np.concatenate([part["x"] for part in parts])

    def field(name: str, usual: int = 0, *lanes: int) -> np.ndarray:
        return np.concatenate([np.broadcast_to(part.get(name, usual), (len(part["x"]), *lanes)) for part in parts])

    names = ["format", "rounding", "saturate", "neg", "abs", *["source"] * (len(config.sources) > 1)]
    fields = {name: field(name) for name in names}
    fields |= {"random": field("random", 0, config.lanes).astype(np.uint32), "dest": ~x}
    fields["byte_sel"] = np.arange(len(x)) % 4
    if config.scales:
        fields |= {"scale": field("scale", SCALE_BIAS, config.lanes), "mx": field("mx")}
    return x, fields


def _scaled_cases(lanes: int, source: Format, fmt: Format) -> Iterator[dict[str, Any]]:
    """Ties that only a scale brings into the target's range, and MX blocks in which one element decides the scale."""
    exponent = -source.max_exponent // 2 if fmt.bits > source.bits else source.max_exponent // 2
    x, is_held = exact_codes(np.ldexp(ties(fmt), exponent), source)
    scale = SCALE_BIAS + (-exponent if fmt.bits > source.bits else exponent)
    yield {"x": x[is_held][in_every_lane(is_held.sum(), lanes)].astype(np.uint32), "scale": scale}
    for code in (source.largest_code, *infinite_codes(source)[:1], *nan_codes(source)[:1]):
        blocks = np.where(np.eye(SCALE_BLOCK, dtype=bool), code, 1).astype(np.uint32)
        yield {"x": blocks.reshape(-1, lanes), "mx": BlockScaling.UP}


def refused_requests(rng: np.random.Generator, config: ConvertConfig) -> tuple[np.ndarray, Fields]:
    """Every code of the ports `format`, `rounding` and `saturate`, whether or not the build has it."""
    codes = grid(np.arange(2**PORT_CODE_BITS), np.arange(4), np.arange(4))
    x, fields = random_requests(rng, config, len(codes[0]))
    unblocked = {"mx": np.zeros(len(x), int)} if config.scales else {}
    return x, fields | dict(zip(("format", "rounding", "saturate"), codes, strict=True)) | unblocked


def expected(config: ConvertConfig, x: np.ndarray, fields: Fields) -> Fields:
    """The golden model's outputs."""
    none = np.zeros(len(x), int)
    random, valid = fields["random"].copy(), np.ones(len(x), bool)
    for n in np.flatnonzero(fields.get("seeded", none)):
        valid[n] = fields["index"][n] % config.lanes == 0
        if valid[n]:
            random[n] = random_words(int(fields["seed"][n]), int(fields["index"][n]), config.lanes)
    scales = fields.get("scale", np.full(x.shape, SCALE_BIAS)).astype(np.uint8)
    words, error = fields["dest"].copy(), np.ones(len(x), np.uint8)
    for source, fmt in itertools.product(config.sources, config.formats):
        pair = (fields.get("source", source.port_code) == source.port_code) & (fields["format"] == fmt.port_code)
        values = model.modify(
            x.astype(source.code_dtype) & 2**source.bits - 1,
            source,
            neg=fields["neg"][:, None],
            absolute=fields["abs"][:, None],
        )
        for scaling in (BlockScaling.FLOOR, BlockScaling.UP):
            rows = pair & (fields.get("mx", none) == scaling)
            found = model.block_scales(values[rows].reshape(-1, SCALE_BLOCK), fmt, scaling)
            scales[rows] = np.repeat(found, SCALE_BLOCK).reshape(-1, config.lanes)
        for rounding, saturate in itertools.product(config.roundings_to(fmt), Saturate):
            rows = valid & pair & (fields["rounding"] == rounding) & (fields["saturate"] == saturate)
            codes = model.convert(
                model.scaled(values[rows], scales[rows], source, fmt), fmt, rounding, saturate, random[rows]
            )
            merged = model.merge_byte(words[rows], codes, fields["byte_sel"][rows, None])
            packed = pad(pack(codes, fmt.storage_bits), 4 * config.lanes).view("<u4") if rows.any() else merged
            words[rows], error[rows] = np.where(fields.get("packed", none)[rows, None], packed, merged), 0
    return {"y": words, "error": error} | ({"scale": scales[:, 0]} if config.scales else {})


def describe(x: np.ndarray, fields: Fields, index: Index) -> str:
    formats = {code: fmt.name for code, fmt in BY_PORT_CODE.items()}
    values = {name: int(each[index[: each.ndim]].flat[0]) for name, each in fields.items()}
    target, rounding = formats.get(values.pop("format"), "no format"), Rounding(values.pop("rounding"))
    mode = f"to {target}, {rounding.name.lower()}"
    return f"x {show(x[index], FP32)} {mode}, " + ", ".join(f"{name} {value:X}" for name, value in values.items())


def check_requests(run: Run, unit: Simulation, x: np.ndarray, fields: Fields) -> None:
    assert isinstance(unit.config, ConvertConfig)
    run.observe(x, fields)
    outputs = run_convert_words(unit, x, **fields)
    for name, wanted in expected(unit.config, x, fields).items():
        run.compare(f"o_{name}", outputs[name], wanted, None, lambda index: describe(x, fields, index), unit)


def run(run: Run) -> None:
    config = ConvertConfig(lanes=1) if run.is_slow else ConvertConfig()
    quick, count = run.at_full_rate(config), 20 if run.is_slow else 8000
    check_requests(run, quick, *random_requests(run.rng, config, count))
    run.check_cycles("one transfer a cycle", quick.cycles, count + quick.design.latency)
    if run.is_slow:
        check_requests(run, quick, *directed_requests(ConvertConfig(1, (E4M3,), (Rounding.NEAREST_EVEN,))))
    else:
        check_requests(run, quick, *directed_requests(config))
        check_requests(run, quick, *refused_requests(run.rng, config))
        check_requests(run, quick, *generator_requests(run.rng, config, 5000))
    requests = random_requests(run.rng, config, 500 if run.is_slow else 3000)
    check_requests(run, run.simulation(config, language="2012"), *requests)
