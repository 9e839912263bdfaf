"""A run of a stream unit as data, and the files in which it reaches a simulator.

Ports are named `STREAM_FIELD`, beside `STREAM_valid` and `STREAM_ready`. The values of a port are an array
with one row a transfer, whose bytes are the port's, least significant first.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from bwgmma.rtl.export.design import Design

OUTPUT_STREAM = "o"
HANDSHAKE = ("valid", "ready")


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
    """

    transfers: dict[str, int]
    values: dict[str, np.ndarray]
    feedback: tuple[str, str] | None = None

    @property
    def sources(self) -> list[str]:
        return [stream for stream in self.transfers if stream != OUTPUT_STREAM]

    @property
    def patience(self) -> int:
        """Cycles without a transfer that mean a hang. A unit may make a silent pass over all its input."""
        return 2000 + 2 * max(self.transfers.values())

    def save(self, folder: Path, design: "Design") -> None:
        ports = {name: size for stream in self.sources for name, size in payload_ports(design.inputs, stream).items()}
        if ports.keys() != self.values.keys():
            raise ValueError(f"{design.top} has the ports {sorted(ports)}, not {sorted(self.values)}")
        for name, size in ports.items():
            values, bits = as_bytes(self.values[name]), design.inputs[name]
            if values.shape[1] != size or (bits % 8 and (values[:, -1] >> bits % 8).any()):
                raise ValueError(f"the values of {name} do not match its {bits} bits")
            values.tofile(folder / f"{name}.bin")
        lines = [f"stream {stream} {count}" for stream, count in self.transfers.items()]
        lines += [f"patience {self.patience}", *(["feedback " + " ".join(self.feedback)] if self.feedback else [])]
        (folder / "job.txt").write_text("\n".join(lines) + "\n")

    @classmethod
    def load(cls, folder: Path, inputs: dict[str, int]) -> Self:
        job = cls({}, {})
        for keyword, *words in map(str.split, (folder / "job.txt").read_text().splitlines()):
            if keyword == "stream":
                job.transfers[words[0]] = int(words[1])
            elif keyword == "feedback":
                job.feedback = (words[0], words[1])
        for stream in job.sources:
            job.values |= load_ports(folder, inputs, stream)
        return job


def load_ports(folder: Path, widths: dict[str, int], stream: str) -> dict[str, np.ndarray]:
    return {
        name: np.fromfile(folder / f"{name}.bin", np.uint8).reshape(-1, size)
        for name, size in payload_ports(widths, stream).items()
    }
