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
        raise ProtocolError(f"{signal._name} has X or Z bits: {signal.value}") from None


class _Stream:
    def __init__(
        self,
        dut: Any,
        prefix: str,
        payload: Iterable[str],
        pauses: Iterator[bool] | None = None,
        *,
        clock: Any = None,
        reset: Any = None,
        reset_active_level: bool = True,
        valid: str | None = None,
        ready: str | None = None,
    ) -> None:
        """Binds to the ports in `payload`, to `PREFIX_valid` and, if the design has it, to `PREFIX_ready`.

        `valid` and `ready` name those two ports where they are spelled otherwise. `clock` and `reset` are signals;
        the clock is `dut.clk` by default. `pauses` says for each cycle whether the driver holds back.
        """
        self._edge = RisingEdge(dut.clk if clock is None else clock)
        self._reset, self._running_level = reset, int(not reset_active_level)
        self._valid = dut[valid or f"{prefix}_valid"]
        self._ready = dut[ready] if ready else getattr(dut, f"{prefix}_ready", None)
        self._payload = {name: dut[name] for name in payload}
        self._pauses = pauses or itertools.repeat(False)

    @property
    def _in_reset(self) -> bool:
        """A reset that nobody drives yet counts as active."""
        return self._reset is not None and self._reset.value != self._running_level


class StreamSource(_Stream):
    """Offers transfers, and holds each until it is taken. Between them the payload is X or noise.

    It offers nothing during a reset, and afterwards goes on with the first transfer that was not taken.
    """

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
            if transfer is not None:
                await self._offer(transfer, noise)
                self.sent += 1
        self.withdraw(noise)

    async def _offer(self, transfer: Transfer, noise: random.Random | None) -> None:
        while True:
            while self._in_reset:
                self.withdraw(noise)
                await self._edge
            self._valid.value = 1
            for name, value in transfer.items():
                self._payload[name].value = value
            await self._edge
            while not self._in_reset:
                if self._ready is None or read(self._ready):
                    return
                await self._edge


class StreamSink(_Stream):
    """Collects transfers, and checks that none is X and that an offer stands until it is taken.

    `waits` says of each pause whether it lasts until there is an offer. That hangs a `valid` that waits for `ready`.
    During a reset it takes and checks nothing.
    """

    def __init__(
        self,
        dut: Any,
        prefix: str,
        payload: Iterable[str],
        pauses: Iterator[bool] | None = None,
        waits: Iterator[bool] | None = None,
        **binding: Any,
    ) -> None:
        super().__init__(dut, prefix, payload, pauses, **binding)
        self._waits = waits or itertools.repeat(False)

    async def receive(self, received: list[Transfer]) -> None:
        """Runs until cancelled."""
        stalled, awaits_offer = None, False
        while True:
            ready = self._ready is None or not (awaits_offer or next(self._pauses))
            if self._ready is not None:
                self._ready.value = ready
            await self._edge
            if self._in_reset:
                stalled = None
                continue
            offer = {name: read(signal) for name, signal in self._payload.items()} if read(self._valid) else None
            if stalled is not None:
                self._check_stands(stalled, offer)
            stalled = None if ready else offer
            awaits_offer = not ready and offer is None and (awaits_offer or next(self._waits))
            if ready and offer is not None:
                received.append(offer)

    def _check_stands(self, stalled: Transfer, offer: Transfer | None) -> None:
        if offer is None:
            raise ProtocolError(f"broken handshake: {self._valid._name} fell before its offer was taken")
        if changed := [name for name in offer if offer[name] != stalled[name]]:
            raise ProtocolError(f"broken handshake: {', '.join(changed)} changed while the output was stalled")
