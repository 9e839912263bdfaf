"""Random and directed cases for the converter. Every setting changes from each transfer to the next."""

import numpy as np

from bwgmma.model import convert as model
from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import FORMATS, FP32, PORT_CODE_BITS, UE5M3, Format
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.rounding import decode
from bwgmma.model.threefry import random_words
from bwgmma.tb.benches.bench import Index, Run, show
from bwgmma.tb.operations import run_convert_words
from bwgmma.tb.simulation import Simulation

SPECIAL = [0, 1, 0x007F_FFFF, 0x0080_0000, 0x7F70_0002, 0x7F7F_FFFF, 0x7F80_0000, 0x7F80_0001, 0x7FFF_FFFF]
Fields = dict[str, np.ndarray]


def hard_inputs(rng: np.random.Generator, fmt: Format, *shape: int) -> np.ndarray:
    """float32 values on and beside the format's codes and ties, in its range, anywhere, and special."""
    levels = np.append(decode(np.arange(fmt.largest_code + 1), fmt), 2.0 ** (fmt.max_exponent + 1))
    below = np.where(
        rng.random(shape) < 0.2,
        rng.choice([0, fmt.largest_code], shape),
        rng.integers(0, len(levels) - 1, shape),
    )
    part = np.choose(
        rng.integers(0, 4, shape), [np.zeros(shape), np.full(shape, 0.5), 1 - 2.0 ** -rng.integers(1, 12, shape), rng.random(shape)]
    )
    near = (levels[below] + part * np.diff(levels)[below]).astype(np.float32).view(np.uint32)
    in_range = (2 ** rng.uniform(fmt.tiny_exponent - 26, fmt.max_exponent + 3, shape)).astype(np.float32)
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


def random_requests(rng: np.random.Generator, config: ConvertConfig, count: int) -> tuple[np.ndarray, Fields]:
    """A few of them ask for what the build lacks."""
    shape = (count, config.lanes)
    choice = rng.integers(0, len(config.formats), count)
    x = np.stack([hard_inputs(rng, fmt, *shape) for fmt in config.formats])[choice, np.arange(count)]
    codes = np.array([fmt.port_code for fmt in config.formats])[choice]

    def seldom(rare: np.ndarray, usual: np.ndarray) -> np.ndarray:
        return np.where(rng.random(count) < 0.02, rare, usual)

    rounding = rng.integers(0, np.where(codes == UE5M3.port_code, len(Rounding), Rounding.HOTSWAP))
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
        index = rng.integers(0, 2**64, count, np.uint64) >> rng.choice(
            np.array([0, 31, 56], np.uint64), count
        )
        fields["seeded"] = rng.random(count) < 0.3
        fields["seed"] = rng.integers(0, 2**32, count, np.uint32)
        fields["index"] = seldom(index, index - index % np.uint64(config.lanes))
    return x, fields


def expected(config: ConvertConfig, x: np.ndarray, fields: Fields) -> tuple[np.ndarray, np.ndarray]:
    """The model's words and error flags."""
    random, valid = fields["random"].copy(), np.ones(len(x), bool)
    for n in np.flatnonzero(fields.get("seeded", [])):
        valid[n] = fields["index"][n] % config.lanes == 0
        if valid[n]:
            random[n] = random_words(int(fields["seed"][n]), int(fields["index"][n]), config.lanes)
    source = model.modify(x, neg=fields["neg"][:, None], absolute=fields["abs"][:, None])
    words, error = fields["dest"].copy(), np.ones(len(x), bool)
    for fmt in config.formats:
        for rounding in config.roundings:
            if rounding is Rounding.HOTSWAP and fmt != UE5M3:
                continue
            for saturate in Saturate:
                mode = (fields["format"] == fmt.port_code) & (fields["rounding"] == rounding)
                rows = valid & mode & (fields["saturate"] == saturate)
                codes = model.convert(source[rows], fmt, rounding, saturate, random[rows])
                words[rows] = model.merge_byte(words[rows], codes, fields["byte_sel"][rows, None])
                error[rows] = False
    return words, error


def describe(x: np.ndarray, fields: Fields, index: Index) -> str:
    formats = {fmt.port_code: fmt.name for fmt in FORMATS.values()}
    values = {name: int(each[index[: each.ndim]].flat[0]) for name, each in fields.items()}
    target, rounding = formats.get(values.pop("format"), "no format"), Rounding(values.pop("rounding"))
    mode = f"to {target}, {rounding.name.lower()}"
    return f"x {show(x[index], FP32)} {mode}, " + ", ".join(
        f"{name} {value:X}" for name, value in values.items()
    )


def check_requests(run: Run, unit: Simulation, x: np.ndarray, fields: Fields) -> None:
    assert isinstance(unit.config, ConvertConfig)
    words, error = run_convert_words(unit, x, **fields)
    wanted_words, wanted_error = expected(unit.config, x, fields)
    run.compare("converted word", words, wanted_words, None, lambda index: describe(x, fields, index))
    run.compare("error flag", error, wanted_error, None, lambda index: describe(x, fields, index))


def run(run: Run) -> None:
    config = ConvertConfig(lanes=1) if run.is_slow else ConvertConfig()
    requests = random_requests(run.rng, config, 2000 if run.is_slow else 15_000)
    check_requests(run, run.simulation(config, language="2012"), *requests)
