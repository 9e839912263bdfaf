"""Images on the RTL: from Python, and through the C runtime on a real core."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import bwgmma
from benchmarks.runtime import cpu_share
from bwgmma.runner.images import infer_on_core
from bwgmma.runner.run import run_kernel
from tests.support.images import bits_of, checkpoint, released
from tests.support.paths import ROOT

HANDLER = """volatile int calls;
__attribute__((interrupt("machine"), aligned(4))) void handler(void) { calls++, bwgmma_advance(&net); }
int main(void) {
    __asm__ volatile(".option arch, +zicsr; csrw mtvec, %0; csrwi 0xBC0, 1; csrs mie, %1; csrsi mstatus, 8"
        : : "r"(handler), "r"(1 << 11));
    bwgmma_enable_interrupt(true);
    return example() ? -1 : calls;
}"""


@pytest.mark.parametrize("cpu", [None, "vexriscv", pytest.param("picorv32", marks=pytest.mark.slow)])
def test_a_released_network_gives_its_bits(cpu):
    path, arrays = released("network")
    network, simulator = bwgmma.load_network(path), bwgmma.Simulator("verilator", memory="ddr3")
    inputs = {port.name: arrays[port.name] for port in network.inputs}
    outputs = infer_on_core(network, inputs, cpu, simulator)[0] if cpu else network.run(inputs, simulator)
    assert bits_of(outputs) == bits_of({port.name: arrays[port.name] for port in network.outputs})
    assert simulator.cycles > simulator.counters["array_busy"] > 0


def test_generate_on_a_core_builds_an_image_of_a_checkpoint(command):
    words = (
        "generate",
        checkpoint(Path("gpt2"), "gpt2", width=16),
        "--token-ids",
        "5,6",
        "--new-tokens",
        2,
        "--past-end",
    )
    found, wanted = command.json(*words, "--cpu", "vexriscv", "--check"), command.json(*words)
    assert found["same_bits"] and (found["tokens"], found["macs"]) == (wanted["tokens"], wanted["macs"])
    assert 0 < found["cpu_cycles"] < found["cycles"] and found["backend"] == "verilator"
    command.refuses(*words, "--cpu", "vexriscv", "--backend", "model", because="only with the backend verilator")


def test_one_file_may_include_all_three_headers(command):
    includes = "".join(f'#include "{name}.h"\n' for name in ("bwgmma", "bwgmma_driver", "bwgmma_runtime"))
    Path("k.c").write_text(includes + 'int main(void) { bwgmma_wait(); return 7 + bwgmma_work_bytes("", 0); }')
    command("compile", "k.c", "-o", "k.elf")
    assert run_kernel("k.elf").status == 7


@pytest.mark.parametrize("cpu", ["emulator", "vexriscv"])
def test_the_manuals_example_runs_blocking_and_by_interrupt(cpu, command):
    [code] = re.findall(r"```c\n(.*?)```", (ROOT / "docs/reference/images.md").read_text(), re.DOTALL)
    path, arrays = released("language_model")
    shutil.copy(path, "model.bwg")
    if cpu != "emulator":  # The checksum of the weights would take the core most of the time.
        code = code.replace("int main(", "int example(").replace("work, 0)", "work, BWGMMA_TRUST_WEIGHTS)") + HANDLER
    Path("k.c").write_text(code)
    command("compile", "k.c", "-o", "k.elf")
    result = run_kernel("k.elf", cpu=cpu, dump=["answer"])
    assert np.frombuffer(result.dumps["answer"], "<u4").tolist() == arrays["tokens"].tolist()
    assert result.status == (0 if cpu == "emulator" else 6)  # The layers and the head, for each token.


@pytest.mark.slow
def test_the_cpu_takes_at_most_a_fiftieth_of_a_token():
    assert cpu_share() <= 0.02
