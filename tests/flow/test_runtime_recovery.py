"""The documented ways back from a hung bus and from a restart of the CPU alone, with the C runtime beside the RTL."""

import ctypes
import shutil

import numpy as np

import bwgmma
from bwgmma.model.tile.memory import PAGE
from bwgmma.model.timing.memories import timing_of
from bwgmma.tb.sim.tile.link import TileLink
from tests.support import images
from tests.support.driver import needs_gcc
from tests.support.images import FOREVER, RUNNING, STOPPED, TIMED_OUT, OnTheHost, bits_of, released
from tests.support.tiles import DEFAULT

# The runtime's clock counts its accesses to registers, of a few cycles each. So this memory outlasts a short wait.
SLOW_MEMORY, SHORT_WAIT, LONG_WAIT = timing_of("ideal", latency=200), 5, 10_000

pytestmark = needs_gcc


class Firmware(OnTheHost):
    """It runs the released network."""

    def __init__(self, library, spare_library):
        path, self._arrays = released("network")
        super().__init__(library, path.read_bytes())
        self._network, self._spare_library = bwgmma.load_network(path), ctypes.CDLL(str(spare_library))
        self._spare_library.connect_tile(self.pointer(0), self._callback)

    def restart(self):
        """Another copy of the library has variables of its own, which know nothing of the run."""
        self._library = self._spare_library
        self.memory.write(PAGE, bytes(PAGE))

    def start_up(self):
        assert self.loaded() == 0, self.reason
        for port in self._network.inputs:
            assert self.copy("set_input", port.name, np.ascontiguousarray(self._arrays[port.name])) == 0, self.reason

    def run_partly(self):
        assert self.begin() == 0 and self.tile.exchange([], cycles=3000).busy

    def assert_runs_right(self):
        assert self.begin() == 0 and not self.tile.exchange([], cycles=10**6).busy and self.complete(FOREVER) == 0
        found = {port.name: np.zeros(port.shape, port.dtype) for port in self._network.outputs}
        assert not any(self.copy("get_output", *each) for each in found.items()), self.reason
        assert bits_of(found) == bits_of({name: self._arrays[name] for name in found})


def test_a_run_is_right_after_each_way_back(tmp_path):
    library = images.runtime_library(tmp_path)
    firmware = Firmware(library, shutil.copy(library, tmp_path / "spare.so"))
    with TileLink(DEFAULT, "verilator", firmware.memory, timing=SLOW_MEMORY) as firmware.tile:
        firmware.start_up()
        firmware.run_partly()
        assert firmware.complete(ctypes.c_uint64(SHORT_WAIT)) == TIMED_OUT == firmware.cancel(SHORT_WAIT)
        firmware.tile.exchange([], reset=True)  # It drops the bursts that the memory still owes, too.
        assert firmware.cancel(SHORT_WAIT) == 0
        firmware.assert_runs_right()

        firmware.run_partly()
        firmware.restart()
        assert firmware.loaded() == RUNNING
        assert firmware.driver("stop_within", LONG_WAIT) == STOPPED
        firmware.start_up()
        firmware.assert_runs_right()
