"""cocotb drivers for valid/ready streams. They bind to ports by name, so they suit any design."""

import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

from cocotb.triggers import RisingEdge
from cocotb.types import LogicArray

Transfer = dict[str, int]


class ProtocolError(AssertionError):
    """The design broke a rule of its streams."""


def read(signal: Any) -> int:
    try:
        return int(signal.value)
    except ValueError:
        raise ProtocolError(f"{signal._name} is {signal.value}, which is not a number") from None


class _Stream:
    """The ports `PREFIX_valid` and, unless the stream is free-running, `PREFIX_ready`, and a payload."""

    def __init__(self, dut: Any, prefix: str, payload: Iterable[str], pauses: Iterator[bool]) -> None:
        self._edge = RisingEdge(dut.clk)
        self._valid, self._ready = dut[f"{prefix}_valid"], getattr(dut, f"{prefix}_ready", None)
        self._payload = {name: dut[name] for name in payload}
        self._pauses = pauses


class StreamSource(_Stream):
    """Offers transfers, and holds each until it is taken. Between them the payload is X or noise."""

    sent = 0

    def withdraw(self, noise: random.Random | None) -> None:
        self._valid.value = 0
        for signal in self._payload.values():
            signal.value = noise.getrandbits(len(signal)) if noise else LogicArray("X" * len(signal))

    async def send(self, transfers: Iterable[Transfer | None], noise: random.Random | None = None) -> None:
        """None stands for a cycle with nothing to offer. Simulators without X need `noise`."""
        self.sent = 0
        for transfer in transfers:
            if transfer is None or next(self._pauses):
                self.withdraw(noise)
                await self._edge
                while next(self._pauses):
                    await self._edge
            if transfer is None:
                continue
            self._valid.value = 1
            for name, value in transfer.items():
                self._payload[name].value = value
            await self._edge
            while self._ready is not None and not read(self._ready):
                await self._edge
            self.sent += 1
        self.withdraw(noise)


class StreamSink(_Stream):
    """Collects transfers, and checks that none is X and that an offer stands until it is taken.

    `waits` says of each pause whether it lasts until there is an offer. That hangs a `valid` that waits for `ready`.
    """

    def __init__(
        self, dut: Any, prefix: str, payload: Iterable[str], pauses: Iterator[bool], waits: Iterator[bool] | None = None
    ) -> None:
        super().__init__(dut, prefix, payload, pauses)
        self._waits = waits or itertools.repeat(False)

    async def receive(self, received: list[Transfer]) -> None:
        """Runs until cancelled."""
        stalled, awaits_offer = None, False
        while True:
            ready = self._ready is None or not (awaits_offer or next(self._pauses))
            if self._ready is not None:
                self._ready.value = ready
            await self._edge
            offer = {name: read(signal) for name, signal in self._payload.items()} if read(self._valid) else None
            if stalled is not None and offer != stalled:
                raise ProtocolError(f"output {len(received)} changed while it was stalled")
            stalled = None if ready else offer
            awaits_offer = not ready and offer is None and (awaits_offer or next(self._waits))
            if ready and offer is not None:
                received.append(offer)
