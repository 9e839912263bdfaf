"""The documented kernels as a testbench. Each checks itself; here its output is also held to the constant."""

import numpy as np

from bwgmma.model.formats import FP32
from bwgmma.model.tile.config import TileConfig
from bwgmma.runner.compiler import KERNELS, compile_kernel
from bwgmma.runner.errors import KernelError
from bwgmma.runner.run import run_beside
from bwgmma.tb.benches.bench import Bench, Run
from bwgmma.tb.toolchain.cache import temporary_folder

RESULTS = {"gemm_fp8.c": 65.0, "handover_fp8.c": 1.0}


def _run(run: Run) -> None:
    for name, value in RESULTS.items():
        with temporary_folder() as folder:
            compile_kernel([KERNELS / name], elf := folder / "kernel.elf")
            try:
                result = run_beside(elf, lambda memory: run.tile(TileConfig(), memory), ["out"])
            except KernelError as error:
                run.fail(f"{name}: {error}")
                continue
        if result.status:
            run.fail(f"{name} exited with status {result.status}")
        out = np.frombuffer(result.dumps["out"], np.float32)
        run.compare(name, out, np.full(out.shape, value, np.float32), FP32, lambda _: "the array `out`")


KERNEL_BENCH = Bench("kernels", _run, simulators=("verilator",))
