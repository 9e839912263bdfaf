"""A run of a stream unit as data, and the files in which it reaches a simulator.

Ports are named `STREAM_FIELD`, beside `STREAM_valid` and `STREAM_ready`. The values of a port are an array
with one row a transfer, whose bytes are the port's, least significant first.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

import numpy as np

from bwgmma.rtl.export.design import Design

OUTPUT_STREAM = "o"
HANDSHAKE = ("valid", "ready")
QUIET_CYCLES = 40  # After the last output. Longer than any pipeline, so that a surplus output would show.
Index = tuple[int, ...]


def as_bytes(values: np.ndarray) -> np.ndarray:
    """[transfers, bytes] from an array whose first axis counts transfers."""
    little_endian = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return little_endian.reshape(len(values), -1).view(np.uint8)


def payload_ports(widths: dict[str, int], stream: str) -> dict[str, int]:
    """The ports that carry a stream's data, with their sizes in bytes."""
    return {
        name: -(-bits // 8)
        for name, bits in widths.items()
        if name.startswith(f"{stream}_") and name.removeprefix(f"{stream}_") not in HANDSHAKE
    }


@dataclass
class Job:
    """`transfers` counts each stream's, the output's too. A port with fewer values repeats them.

    `feedback` is (input port, output port): when the input's values run out, it takes the output's in order.
    `transfer_of` says which output transfer carries an element of the caller's result.
    """

    transfers: dict[str, int]
    values: dict[str, np.ndarray]
    feedback: tuple[str, str] | None = None
    transfer_of: Callable[[Index], int] = itemgetter(0)

    @property
    def sources(self) -> list[str]:
        return [stream for stream in self.transfers if stream != OUTPUT_STREAM]

    @property
    def patience(self) -> int:
        """Cycles without a transfer that mean a hang. A unit may make a silent pass over all its input."""
        return 2000 + 2 * max(self.transfers.values())

    def save(self, folder: Path, design: Design) -> None:
        """A file for each port, job.txt for harness.cpp and job.json for player.py."""
        sources = {stream: payload_ports(design.inputs, stream) for stream in self.sources}
        ports = {name: size for sizes in sources.values() for name, size in sizes.items()}
        if ports.keys() != self.values.keys():
            raise ValueError(f"{design.top} has the ports {sorted(ports)}, not {sorted(self.values)}")
        for name, size in ports.items():
            values, bits = as_bytes(self.values[name]), design.inputs[name]
            if values.shape[1] != size or (bits % 8 and (values[:, -1] >> bits % 8).any()):
                raise ValueError(f"the values of {name} do not match its {bits} bits")
            (folder / f"{name}.bin").write_bytes(values.data)
        limits = {"patience": self.patience, "quiet": QUIET_CYCLES}
        lines = [f"stream {stream} {count}" for stream, count in self.transfers.items()]
        lines += [f"{name} {cycles}" for name, cycles in limits.items()]
        lines += ["feedback " + " ".join(self.feedback)] if self.feedback else []
        (folder / "job.txt").write_text("\n".join(lines) + "\n")
        streams = {"sources": sources, "sink": payload_ports(design.outputs, OUTPUT_STREAM)}
        plan = {"transfers": self.transfers, "feedback": self.feedback}
        (folder / "job.json").write_text(json.dumps(streams | plan | limits, default=int))


def load_ports(folder: Path, widths: dict[str, int], stream: str) -> dict[str, np.ndarray]:
    return {
        name: np.fromfile(folder / f"{name}.bin", np.uint8).reshape(-1, size)
        for name, size in payload_ports(widths, stream).items()
    }
