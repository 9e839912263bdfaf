"""Global memory for cocotb: with a fixed latency, or as a cocotbext-axi subordinate with random delays."""

import random
from collections import deque
from typing import Any

import numpy as np
from cocotb.triggers import RisingEdge
from cocotbext.axi import AxiBus, AxiSlave

from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.tb.sim.drivers import read
from bwgmma.tb.sim.tile.protocol import READ_LATENCY
from bwgmma.tb.sim.traffic import pauses

DECERR = 3


class Contents:
    """The shared file's bytes, as the target that cocotbext-axi wants: what does not exist raises."""

    def __init__(self, path: str, ranges: list[list[int]]) -> None:
        self._bytes, self._ranges = np.memmap(path, np.uint8, "r+"), [range(*each) for each in ranges]
        self.transfers = 0

    def fragment(self, address: int) -> np.ndarray | None:
        self.transfers += 1
        return self._bytes[address : address + FRAGMENT] if any(address in each for each in self._ranges) else None

    def _existing(self, address: int) -> np.ndarray:
        if (fragment := self.fragment(address)) is None:
            raise LookupError(f"no memory at {address:#x}")
        return fragment

    async def read(self, address: int, length: int) -> bytes:
        return self._existing(address).tobytes()

    async def write(self, address: int, data: bytes) -> None:
        self._existing(address)[:] = np.frombuffer(data, np.uint8)


def attach_random(dut: Any, contents: Contents, rng: random.Random, stall: float) -> None:
    slave: Any = AxiSlave(AxiBus.from_prefix(dut, "m_axi"), dut.clk, dut.rst, target=contents)
    reads, writes = slave.read_if, slave.write_if
    for channel in (reads.ar_channel, reads.r_channel, writes.aw_channel, writes.w_channel, writes.b_channel):
        channel.set_pause_generator(pauses(rng, stall))
        channel.queue_occupancy_limit = rng.choice([2, 40])


async def serve_with_fixed_latency(dut: Any, contents: Contents) -> None:
    """One read beat and one write beat a cycle, timed as in host.cpp."""
    beats: deque[tuple[int, int, bool]] = deque()  # When each read beat is due, its address, and if it is last.
    addresses: deque[int] = deque()
    responses: deque[tuple[int, bool]] = deque()
    now, failed = 0, False
    dut.m_axi_arready.value, dut.m_axi_awready.value, dut.m_axi_rid.value, dut.m_axi_bid.value = 1, 1, 0, 0
    while True:
        r_valid, b_valid = bool(beats and beats[0][0] <= now), bool(responses and responses[0][0] <= now)
        w_ready = bool(addresses)
        dut.m_axi_rvalid.value, dut.m_axi_bvalid.value, dut.m_axi_wready.value = r_valid, b_valid, w_ready
        if r_valid:
            fragment = contents.fragment(beats[0][1])
            dut.m_axi_rdata.value = 0 if fragment is None else int.from_bytes(fragment.tobytes(), "little")
            dut.m_axi_rresp.value, dut.m_axi_rlast.value = DECERR * (fragment is None), beats[0][2]
        if b_valid:
            dut.m_axi_bresp.value = DECERR * responses[0][1]
        await RisingEdge(dut.clk)
        if read(dut.rst):
            for queue in (beats, addresses, responses):
                queue.clear()
            continue
        if r_valid and read(dut.m_axi_rready):
            beats.popleft()
        if b_valid and read(dut.m_axi_bready):
            responses.popleft()
        if w_ready and read(dut.m_axi_wvalid):
            if (fragment := contents.fragment(addresses.popleft())) is None:
                failed = True
            else:
                fragment[:] = np.frombuffer(read(dut.m_axi_wdata).to_bytes(FRAGMENT, "little"), np.uint8)
            if read(dut.m_axi_wlast):
                responses.append((now + READ_LATENCY, failed))
                failed = False
        if read(dut.m_axi_arvalid):
            start, last = read(dut.m_axi_araddr), read(dut.m_axi_arlen)
            beats.extend((now + READ_LATENCY, start + FRAGMENT * n, n == last) for n in range(last + 1))
        if read(dut.m_axi_awvalid):
            addresses.extend(read(dut.m_axi_awaddr) + FRAGMENT * n for n in range(read(dut.m_axi_awlen) + 1))
        now += 1
