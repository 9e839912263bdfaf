"""The descriptions of the timed memories."""

import pytest

from bwgmma.model.timing.memories import timing_of


def test_bad_memories_are_refused():
    for arguments, error, cause in [
        (("sram",), ValueError, "ideal, dram, shared, not 'sram'"),
        (("dram", 0), ValueError, "from 1 to 10,000"),
        (("dram", 10_001), ValueError, "from 1 to 10,000"),
        (("dram", 1.5), TypeError, "an integer"),
        (("dram", True), TypeError, "an integer"),
    ]:
        with pytest.raises(error, match=cause):
            timing_of(*arguments)
