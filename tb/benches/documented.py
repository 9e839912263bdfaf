"""The documented vectors, at full size. Their expected values are constants, not the golden model's."""

import numpy as np

from bwgmma.model.config import TILE_K, TILE_M, TILE_N, ConvertConfig, MmaConfig, SoftmaxConfig
from bwgmma.model.formats import E4M3, FP16, FP32, NARROW_FORMATS, UE5M3, Format
from bwgmma.model.matrices import Matrices
from bwgmma.model.modes import Rounding
from bwgmma.model.rounding import decode
from bwgmma.tb.benches import convert
from bwgmma.tb.benches.bench import Run, Shown
from bwgmma.tb.benches.products import check_gemm
from bwgmma.tb.benches.softmax import check_softmax
from bwgmma.tb.benches.worked_conversions import worked_conversions
from bwgmma.tb.sim.operations import SoftmaxRows, run_convert_words

ONE, TWO = 0x38, 0x40
ARRAY = f"MAC array: one BWGMMA operation, A x B + C with M = {TILE_M}, N = {TILE_N} and K = {TILE_K}"
ATTENTION = "Softmax between two BWGMMA operations, each step fed by the RTL before it"
CONVERTER = "Converter: stochastic rounding from FP32, with the given random word"
# The conversions that are printed, as (FP32 bits, random word, format). Each pair lies on either side of a carry.
SHOWN_CONVERSIONS = (
    (0x3F88_0000, 0x7FFF_FFFF, E4M3),
    (0x3F88_0000, 0x8000_0000, E4M3),
    (0x3A00_0000, 0xBFFF_FFFF, E4M3),
    (0x3A00_0000, 0xC000_0000, E4M3),
    (0x3FFC_0000, 0xC000_0000, UE5M3),
)


def run(run: Run) -> None:
    _attention(run)
    _conversions(run, ConvertConfig())


def run_long(run: Run) -> None:
    _attention(run)
    for config in (ConvertConfig(), ConvertConfig(formats=NARROW_FORMATS)):  # The default build lacks FNUZ.
        _conversions(run, config)


def _attention(run: Run) -> None:
    def filled(values: list[int], dtype: type, rows: int, columns: int) -> np.ndarray:
        return np.stack([np.full((rows, columns), value, dtype) for value in values])

    array = run.simulation(MmaConfig())
    a, b = filled([ONE, ONE], np.uint8, TILE_M, TILE_K), filled([TWO, ONE], np.uint8, TILE_K, TILE_N)
    c = filled([1, 0], np.float32, TILE_M, TILE_N)
    wanted = filled([0x4282_0000, 0x4200_0000], np.uint32, TILE_M, TILE_N)
    d, scores = check_gemm(run, "65.0, and scores of 32.0", array, Matrices(a, b), c, wanted=wanted)
    _show(run, ARRAY, f"A = {_text(a[0], E4M3)}, B = {_text(b[0], E4M3)}, C = {c[0, 0, 0]}", wanted[0], d, FP32)
    _show(run, ATTENTION, f"Q = {_text(a[1], E4M3)} times K = {_text(b[1], E4M3)}", wanted[1], scores, FP32)

    rows = np.hstack([scores, scores])  # A row of P spans two submatrices of scores.
    wanted = [np.full(rows.shape, 0x10, np.uint8), np.full(rows.shape, 0x2800, np.uint16)]
    groups = [SoftmaxRows(rows, E4M3), SoftmaxRows(rows, FP16)]
    p = check_softmax(run, "P = 1/32", run.simulation(SoftmaxConfig()), groups, wanted)
    for group, expected, got in zip(groups, wanted, p, strict=True):
        inputs = f"softmax of {rows.shape[1]} such scores, to {group.fmt.name.upper()}"
        _show(run, ATTENTION, inputs, expected, got, group.fmt)

    wanted = filled([0x3F80_0000], np.uint32, TILE_M, TILE_N)
    out = check_gemm(run, "P V = 1.0", array, Matrices(p[0][None], b[1:]), c[1:], wanted=wanted)
    _show(run, ATTENTION, f"P = {_text(p[0], E4M3)} times V = {_text(b[1], E4M3)}", wanted, out, FP32)


def _conversions(run: Run, config: ConvertConfig) -> None:
    """Each case that the build has, in every lane and every byte."""
    cases = [case for case in worked_conversions() if case.fmt in config.formats]
    table = [(each.bits, each.random, each.fmt.port_code, each.rounding, each.saturate, each.code) for each in cases]
    bits, random, fmt, rounding, saturate, codes = np.repeat(np.array(table, np.uint32), 4, axis=0).T
    x = np.repeat(bits[:, None], config.lanes, axis=1).view(np.float32)
    byte_sel = np.arange(len(x)) % 4
    fields = {
        "random": random[:, None],
        "dest": np.full(x.shape, 0xA5A5_A5A5, np.uint32),
        "format": fmt,
        "rounding": rounding,
        "saturate": saturate,
        "byte_sel": byte_sel,
    }
    unit = run.simulation(config)
    words = run_convert_words(unit, x, **fields)["y"]
    wanted, selected = fields["dest"].copy(), (np.arange(len(x)), slice(None), byte_sel)
    wanted.view(np.uint8).reshape(*x.shape, 4)[selected] = codes[:, None]
    fields["random"] = random
    run.compare("worked conversion", words, wanted, None, lambda index: convert.describe(x, fields, index), unit)

    got = words.view(np.uint8).reshape(*x.shape, 4)[selected]
    for source, word, to in SHOWN_CONVERSIONS:
        rows = (bits == source) & (random == word) & (fmt == to.port_code) & (rounding == Rounding.STOCHASTIC)
        inputs = f"{_number(x[rows][0, 0].item())} to {to.name.upper()}, random 0x{word:08X}"
        _show(run, CONVERTER, inputs, codes[rows].astype(np.uint8), got[rows], to)


def _show(run: Run, title: str, inputs: str, expected: np.ndarray, got: np.ndarray, fmt: Format) -> None:
    run.shown.append(Shown(title, inputs, _text(expected, fmt), _text(got, fmt)))


def _text(values: np.ndarray, fmt: Format) -> str:
    """The one value that all elements should have, with its code."""
    codes = np.unique(values.view(f"u{values.itemsize}"))
    if len(codes) > 1:
        return f"{len(codes)} different values"
    return f"{_number(decode(codes, fmt).item())} (0x{codes[0]:0{2 * codes.itemsize}X})"


def _number(value: float) -> str:
    return f"1/{1 / value:.0f}" if 0 < value < 1 and (1 / value).is_integer() else str(value)
