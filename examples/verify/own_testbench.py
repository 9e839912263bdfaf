"""A cocotb testbench for plain_convert.v, made from bwgmma's drivers and golden model.

Run it with `python examples/verify/own_testbench.py`, with Icarus Verilog on `PATH`. It builds in `sim_build`.
"""

import random
import sys
from pathlib import Path
from typing import Any

import cocotb
import numpy as np
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

import bwgmma
from bwgmma.tb.sim.drivers import StreamSink, StreamSource
from bwgmma.tb.sim.traffic import pauses


@cocotb.test(timeout_time=1, timeout_unit="ms")
async def rounds_as_the_golden_model_does(dut: Any) -> None:
    rng = np.random.default_rng(1)
    values, noise = rng.normal(size=500).astype(np.float32), rng.integers(0, 256, 500, np.uint32)
    expected = bwgmma.convert(values, "e4m3", rounding="stochastic", random=noise << 24)

    timing = {"clock": dut.aclk, "reset": dut.aresetn, "reset_active_level": False}
    source = StreamSource(dut, "in", ["in_value", "in_noise"], pauses(random.Random(1), 0.2), **timing)
    sink = StreamSink(dut, "out", ["out_code"], pauses(random.Random(2), 0.3), **timing)
    transfers = [{"in_value": int(x), "in_noise": int(r)} for x, r in zip(values.view(np.uint32), noise, strict=True)]
    received = []
    cocotb.start_soon(source.send(transfers))
    cocotb.start_soon(sink.receive(received))

    dut.aresetn.value = 0
    Clock(dut.aclk, 10, unit="ns").start(start_high=False)
    await ClockCycles(dut.aclk, 3)
    dut.aresetn.value = 1
    while len(received) < len(transfers):
        await RisingEdge(dut.aclk)
    assert [each["out_code"] for each in received] == expected.view(np.uint8).tolist()


if __name__ == "__main__":
    runner, this_file = get_runner("icarus"), Path(__file__).resolve()
    design = this_file.with_name("plain_convert.v")
    runner.build(sources=[design], hdl_toplevel=design.stem, timescale=("1ns", "1ps"), always=True)
    _, failures = get_results(runner.test(hdl_toplevel=design.stem, test_module=this_file.stem))
    sys.exit(failures > 0)  # cocotb's runner returns as usual after a failed test.
