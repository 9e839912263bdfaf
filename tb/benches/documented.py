"""The documented vectors, at full size. Their expected values are constants, not the model's."""

import numpy as np

from bwgmma.model.config import TILE_K, TILE_M, TILE_N, ConvertConfig, MmaConfig, SoftmaxConfig
from bwgmma.model.formats import E4M3, FP16, NARROW_FORMATS
from bwgmma.model.matrices import Matrices
from bwgmma.tb.benches import convert
from bwgmma.tb.benches.bench import Run
from bwgmma.tb.benches.products import check_gemm
from bwgmma.tb.benches.softmax import check_softmax
from bwgmma.tb.benches.worked_conversions import worked_conversions
from bwgmma.tb.sim.operations import SoftmaxRows, run_convert_words

ONE, TWO = 0x38, 0x40


def run(run: Run) -> None:
    _attention(run)
    _conversions(run, ConvertConfig())


def run_long(run: Run) -> None:
    _attention(run)
    for config in (ConvertConfig(), ConvertConfig(formats=NARROW_FORMATS)):  # The default build lacks FNUZ.
        _conversions(run, config)


def _attention(run: Run) -> None:
    def tiles(values: list[int], dtype: type, rows: int, columns: int) -> np.ndarray:
        return np.stack([np.full((rows, columns), value, dtype) for value in values])

    array = run.simulation(MmaConfig())
    a, b = tiles([ONE, ONE], np.uint8, TILE_M, TILE_K), tiles([TWO, ONE], np.uint8, TILE_K, TILE_N)
    c = tiles([1, 0], np.float32, TILE_M, TILE_N)
    wanted = tiles([0x4282_0000, 0x4200_0000], np.uint32, TILE_M, TILE_N)
    _, scores = check_gemm(run, "65.0, and scores of 32.0", array, Matrices(a, b), c, wanted=wanted)

    rows = np.hstack([scores, scores])  # A row of P spans two tiles of scores.
    wanted = [np.full(rows.shape, 0x10, np.uint8), np.full(rows.shape, 0x2800, np.uint16)]
    groups = [SoftmaxRows(rows, E4M3), SoftmaxRows(rows, FP16)]
    p, _ = check_softmax(run, "P = 1/32", run.simulation(SoftmaxConfig()), groups, wanted)

    check_gemm(
        run, "P V = 1.0", array, Matrices(p[None], b[1:]), c[1:], wanted=tiles([0x3F80_0000], np.uint32, TILE_M, TILE_N)
    )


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
    words = run_convert_words(run.simulation(config), x, **fields)["y"]
    wanted = fields["dest"].copy()
    wanted.view(np.uint8).reshape(*x.shape, 4)[np.arange(len(x)), :, byte_sel] = codes[:, None]
    fields["random"] = random
    run.compare("worked conversion", words, wanted, None, lambda index: convert.describe(x, fields, index))
