"""Rows of scores to the softmax unit's transfers, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bwgmma.model.config import SoftmaxConfig
from bwgmma.model.formats import Format
from bwgmma.model.matrices import pad
from bwgmma.model.softmax_constants import OUT_SCALE_BITS
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.job import Index, Job
from bwgmma.tb.sim.simulation import Simulation


@dataclass(frozen=True)
class SoftmaxRows:
    """Rows of one length that share their settings."""

    scores: np.ndarray  # float32 [rows, length]
    fmt: Format
    scale: float = 1.0
    out_exponent: int = 0


def _transfer_counts(lanes: int, groups: Sequence[SoftmaxRows]) -> list[int]:
    return [len(group.scores) * -(-group.scores.shape[1] // lanes) for group in groups]


def softmax_job(lanes: int, groups: Sequence[SoftmaxRows]) -> Job:
    """All groups back to back. Rows are filled up with -Inf, which has no effect."""
    scores = [pad(group.scores, lanes, fill=-np.inf).reshape(len(group.scores), -1, lanes) for group in groups]
    counts = _transfer_counts(lanes, groups)
    last = np.concatenate([np.tile(np.arange(rows.shape[1]) == rows.shape[1] - 1, len(rows)) for rows in scores])
    settings = {
        "i_scale": np.array([group.scale for group in groups], np.float32),
        "i_out_scale": np.array([group.out_exponent % 2**OUT_SCALE_BITS for group in groups], np.uint8),
        "i_format": np.array([group.fmt.port_code for group in groups], np.uint8),
    }
    values = {
        "i_scores": np.concatenate([rows.reshape(-1, lanes) for rows in scores]),
        "i_last": last,
        **{name: np.repeat(each, counts) for name, each in settings.items()},
    }

    def transfer_of(index: Index) -> int:
        group, row, column = index
        return sum(counts[:group]) + row * scores[group].shape[1] + column // lanes

    return Job({"i": len(last), "o": len(last)}, values, transfer_of=transfer_of)


def run_softmax(simulation: Simulation, groups: Sequence[SoftmaxRows]) -> list[np.ndarray]:
    """The codes of each group. For `Simulation.cycle_of`, an element's index is (group, row, column)."""
    assert isinstance(simulation.config, SoftmaxConfig)
    lanes = simulation.config.lanes
    job, counts = softmax_job(lanes, groups), _transfer_counts(lanes, groups)
    outputs = simulation.run(job)
    if len(wrong := np.flatnonzero(outputs["o_last"][:, 0] != job.values["i_last"])):
        cycle = simulation.output_cycles[wrong[0]]
        raise SimulationError(f"at cycle {cycle}, softmax's o_last does not mark the end of a row of scores")
    return [
        part.view(group.fmt.code_dtype)[:, :lanes].reshape(len(group.scores), -1)[:, : group.scores.shape[1]]
        for group, part in zip(groups, np.split(outputs["o_p"], np.cumsum(counts)[:-1]), strict=True)
    ]
