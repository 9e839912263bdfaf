"""Programs on the RTL of real cores, beside the tile."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import bwgmma
from bwgmma.model.tile.isa import INSTRUCTIONS
from bwgmma.runner import real_core
from bwgmma.runner.compiler import FLAGS
from bwgmma.runner.run import CPUS, run_kernel
from bwgmma.tb.designs import design_of
from bwgmma.tb.sim.system.cores import CORES
from bwgmma.tb.toolchain import process, tools
from tests.support.oracles import same_bits
from tests.support.tiles import DEFAULT

both_cores = pytest.mark.parametrize("cpu", CORES)
WORDS = "".join(f"#define OP_{name} {instruction.bits:#x}u\n" for name, instruction in INSTRUCTIONS.items())
WINDOW = """
#define REG(name) BWGMMA_REGISTER(BWGMMA_REG_##name)
static inline void issue(uint32_t word, uint32_t rs1, uint32_t rs2, uint32_t rd) {
    __asm__ volatile("" ::: "memory");
    REG(RS1) = rs1, REG(RS2_0) = rs2, REG(RD) = rd, REG(INSTRUCTION) = word;
}
static inline void poll(void) { while (REG(STATUS) & 1); __asm__ volatile("" ::: "memory"); }
"""
PRODUCT = """
    uint32_t seed = 1;
    for (int n = 0; n < 128; n++) {
        seed = seed * 1664525 + 1013904223;
        a[n] = seed & 0xB7B7B7B7;
        ((volatile uint32_t *)BWGMMA_SMEM)[n] = b[n] = seed / (n + 1) & 0xB7B7B7B7;
    }
    ((volatile uint8_t *)BWGMMA_SMEM)[5] = ((uint8_t *)b)[5] = 0x38;
    if (((volatile uint32_t *)d)[0]) return 1; /* A data cache would now hold a stale zero. */
    issue(OP_copy_in, 0, BWGMMA_ADDRESS(a), BWGMMA_SHAPE(1, 512));
    issue(OP_bwgmma_zero, 0, BWGMMA_SMEM, 1024);
    issue(OP_copy_out, 1024, BWGMMA_ADDRESS(d), BWGMMA_SHAPE(1, 1024));
    poll();
    return 2 + d[0] % 200;"""


def build(command, body, before=""):
    Path("k.c").write_text(f'#include "bwgmma.h"\n{WORDS}{WINDOW}{before}\nint main(void) {{ {body} }}\n')
    command("compile", "k.c", "-o", "k.elf")


@pytest.mark.parametrize(
    ("cpu", "memory"),
    [("emulator", "ideal"), ("vexriscv", "dram"), ("vexriscv", "ddr3"), ("vexriscv", "shared"), ("picorv32", "shared")],
)
def test_a_product_through_the_window(command, cpu, memory):
    build(command, PRODUCT, "BWGMMA_ALIGNED uint32_t a[128], b[128], d[256];")
    result = run_kernel("k.elf", cpu=cpu, memory=memory, dump=["a", "b", "d"])
    a, b = (np.frombuffer(result.dumps[name], "float8_e4m3fn") for name in "ab")
    d = np.frombuffer(result.dumps["d"], np.uint32)
    same_bits(d, bwgmma.gemm(a.reshape(16, 32), b.reshape(32, 16)).ravel())
    assert result.status == 2 + d[0] % 200 and len(set(d)) > 200


def test_every_cpu_runs_the_same_instructions(command):
    before = "volatile uint32_t x = 7; volatile int16_t y[4]; char far[40 << 20];"
    build(
        command, "for (int n = 1; n < 50; n++) x = x * x / n + n, y[n % 4] -= x; far[x >> 7] = 1; return 256;", before
    )
    reports = []
    for cpu in CPUS:
        assert command.status("run", "k.elf", "--cpu", cpu, "--dump", "x", "--dump", "y", "--json") == 1
        report = json.loads(command.out)
        assert (report["cpu"], report["backend"]) == (cpu, "verilator" if cpu in CORES else "model")
        reports.append([report[key] for key in ("status", "cpu_instructions", "dumps")])
    assert reports[0][0] == 256 and reports == [reports[0]] * len(CPUS)


@both_cores
def test_the_clock_runs_while_the_tile_is_idle(command, cpu):
    body = """for (int n = 0; n < 3; n++) {
            uint32_t start = REG(CYCLES), left = 100 << n;
            __asm__ volatile(".balign 32; 1: addi %0, %0, -1; bnez %0, 1b" : "+r"(left));
            took[n] = REG(CYCLES) - start;
        }
        return 0;"""
    build(command, f'_Pragma("nounroll") {body}', "uint32_t took[3];")
    _, few, many = command.json("run", "k.elf", "--cpu", cpu, "--dump", "took")["dumps"]["took"]
    assert (many - few) / 200 == pytest.approx({"vexriscv": 3, "picorv32": 8}[cpu], abs=0.05)


@both_cores
def test_work_left_at_the_exit_is_finished_counted_and_traced(command, cpu):
    body = "issue(OP_store_word, 0, 77, 0); issue(OP_copy_out, 0, BWGMMA_ADDRESS(d), BWGMMA_SHAPE(1, 16)); return 0;"
    build(command, body, "BWGMMA_ALIGNED uint32_t d[4];")
    report = command.json("run", "k.elf", "--cpu", cpu, "--latency", 500, "--dump", "d", "--trace", "t.json")
    assert report["dumps"]["d"][0] == 77 and report["instructions"] == 2 and 500 < report["store_busy"] < 520
    [store] = [each for each in json.loads(Path("t.json").read_text())["traceEvents"] if each["name"] == "store"]
    assert store["dur"] == report["store_busy"] and store["ts"] + store["dur"] <= report["cycles"]


LOAD, STORE = r"\(instruction 0x\w{6}[08]3\)", r"\(instruction 0x\w{6}[2a]3\)"
FAILURES = {
    "illegal": ('__asm__(".word 0xFFFFFFFF");', r"\(instruction 0xffffffff\): the instruction is illegal"),
    "custom": ("bwgmma_wait();", r"\(bwgmma_wait\): this core has no custom instructions"),
    "warps": ("bwgmma_set_lanes(3);", r"0b\): only the emulator has warps"),
    "breakpoint": ('__asm__("ebreak");', r"00100073\): the CPU met a breakpoint"),
    "call": ('__asm__("li a7, 64; ecall");', r"00000073\): system call 64 does not exist"),
    "odd load": ('__asm__("lw a0, -6(sp)");', rf"{LOAD}: the access to 0x\w{{7}}a is misaligned"),
    "odd store": ('__asm__("sh a0, -3(sp)");', rf"{STORE}: the access to 0x\w{{7}}d is misaligned"),
    "odd jump": ("((void (*)(void))((char *)main + 2))();", r"7\): the jump to 0x\w{7}[26ae] is misaligned"),
    "missing load": ("*(volatile int *)0x7000000;", rf"{LOAD}: there is no memory at 0x07000000"),
    "missing store": ("*(volatile int *)0x7000000 = 1;", rf"{STORE}: there is no memory at 0x07000000"),
    "missing code": ("((void (*)(void))0x7000000)();", "pc 0x07000000: there is no memory at 0x07000000"),
    "refused load": ("REG(CONTROL);", rf"{LOAD}: the tile refused this access to 0xff100104"),
    "refused store": ("REG(CYCLES) = 1; bwgmma_exit(0);", rf"{STORE}: the tile refused this access to 0xff100080"),
    "past SMEM": ("*(volatile int *)(BWGMMA_SMEM + 0x10000) = 1;", r"at pc .* SMEM\): tile fault RANGE"),
    "late fault": ("issue(OP_tcgen05_cb, 0, 0x7000000, 0);", r"at pc .*\(tcgen05_cb .*tile fault BUS"),
    "cleared fault": ("issue(OP_set_keys, 999, 0, 0); poll(); REG(CONTROL) = 1;", "at pc .*tile fault VALUE"),
    "fault, then a loop": ("issue(OP_set_keys, 999, 0, 0); for (;;);", "at pc .*tile fault VALUE"),
    "limit": ("for (;;);", r"6f\): the kernel was stopped at the limit of 1,000 instructions"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failing_program_is_named_with_its_place(command, name):
    body, cause = FAILURES[name]
    build(command, f"{body} return 0;")
    messages = set()
    for cpu in CORES:
        command.refuses("run", "k.elf", "--cpu", cpu, "--limit", 1000, because=f"{cpu} at pc 0x")
        assert re.search(cause, command.err), command.err
        messages.add(command.err.partition(f"error: {cpu}")[2])
    assert len(messages) == 1


@both_cores
def test_a_blocking_read_hangs_on_a_shared_interconnect_and_says_so(command, monkeypatch, cpu):
    monkeypatch.setattr(real_core, "PATIENCE", 2000)
    copy = "issue(OP_copy_in, 0, BWGMMA_ADDRESS(a), BWGMMA_SHAPE(1, 1024));"
    build(
        command, f"{copy} issue(OP_tcgen05_cp_wait, 0, 0, 0); REG(ANSWER_0); return 0;", "BWGMMA_ALIGNED char a[1024];"
    )
    command("run", "k.elf", "--cpu", cpu, "--memory", "dram")
    command.refuses(
        "run", "k.elf", "--cpu", cpu, "--memory", "shared", because="never answered this access to 0xff100130"
    )


JOB = """#include "bwgmma_driver.h"
BWGMMA_ALIGNED uint8_t a[16] = {0x40, 0x40, 0x38};
BWGMMA_ALIGNED float d[4];
bwgmma_task task;
static void start(void) {
    bwgmma_prepare_gemm(&task, &(bwgmma_gemm_job){.m = 1, .n = 1, .k = 16, .a = a, .b = a, .d = d, .b_transposed = 1});
    bwgmma_enable_interrupt(true);
    bwgmma_start(&task);
}
"""
HANDLER = """volatile int calls, outcome = -1;
__attribute__((interrupt("machine"), aligned(4))) void handler(void) { calls++, outcome = bwgmma_poll(); }"""
ENABLE = """__asm__ volatile(".option arch, +zicsr; csrw mtvec, %0; csrwi 0xBC0, 1; csrs mie, %1; csrsi mstatus, 8"
    : : "r"(handler), "r"(1 << 11));"""
WAIT_FOR_IRQ = 'int pending; __asm__ volatile(".insn r 0x0B, 4, 4, %0, x0, x0" : "=r"(pending) : : "memory");'


def test_vexriscv_takes_the_interrupt_of_a_jobs_end(command):
    build(command, f"{ENABLE} start(); while (!calls); return 10 * calls + outcome;", JOB + HANDLER)
    result = run_kernel("k.elf", cpu="vexriscv", memory="shared", dump=["d"])
    assert result.status == 10 and np.frombuffer(result.dumps["d"], np.float32)[0] == 9


RESTARTS = """volatile int calls, ends;
__attribute__((interrupt("machine"), aligned(4))) void handler(void) {
    calls++;
    if (bwgmma_poll() == 0 && ++ends % 3) bwgmma_start(&task);
}"""


def test_a_handler_starts_the_next_job_while_main_polls(command):
    body = """for (int delay = 0; delay < 40; delay++) {
            start();
            for (int left = delay; left; left--) __asm__ volatile("");
            while (ends < 3 * (delay + 1)) bwgmma_poll();
        }
        return calls;"""
    build(command, ENABLE + body, JOB + RESTARTS)
    assert run_kernel("k.elf", cpu="vexriscv", limit=1_000_000).status == 120


def test_picorv32_wakes_at_a_jobs_end_and_not_without_one(command, monkeypatch):
    monkeypatch.setattr(real_core, "PATIENCE", 2000)
    build(command, f"start(); {WAIT_FOR_IRQ} return pending + bwgmma_poll();", JOB)
    assert command.status("run", "k.elf", "--cpu", "picorv32") == 1 << 3
    build(command, f"{WAIT_FOR_IRQ} return 0;")
    command.refuses("run", "k.elf", "--cpu", "picorv32", because="waits for an interrupt that does not come")


@both_cores
def test_a_fault_is_found_while_a_jobs_end_holds_the_line_high(command, cpu):
    build(command, "start(); poll(); issue(OP_set_keys, 999, 0, 0); poll(); REG(CONTROL) = 1; return 0;", JOB)
    command.refuses("run", "k.elf", because="tile fault VALUE")
    [place] = re.findall(r"at pc \w+", command.err)
    command.refuses("run", "k.elf", "--cpu", cpu, because=f"{place} (set_keys zero): tile fault VALUE")


def test_a_job_that_outlives_the_program_for_ever_is_an_error(command, monkeypatch):
    monkeypatch.setattr(real_core, "PATIENCE", 2000)
    chained = JOB.replace("bwgmma_start(", "task.next = &task; bwgmma_start(")
    build(command, "start(); return 0;", chained)
    command.refuses("run", "k.elf", "--cpu", "vexriscv", "--limit", 5000, because="exited, but its job does not end")


IN_HIGH_MEMORY = "SECTIONS { . = 0xFEFF0800; .all : { *(.text* .sdata* .data*) } /DISCARD/ : { *(.eh_frame*) } }"
RETURNS_X = 'volatile int x = 42; void _start(void) { __asm__ volatile("mv a0, %0; li a7, 93; ecall" : : "r"(x)); }'


def compile_with_zig(*options):
    Path("start.c").write_text(RETURNS_X)
    zig = tools.find(tools.ZIG)
    process.run([zig.path, "cc", *FLAGS, *options, "start.c", "-o", "k.elf"], env=zig.environment())


@both_cores
def test_segments_may_lie_just_below_smem(command, cpu):
    Path("high.ld").write_text(IN_HIGH_MEMORY)
    compile_with_zig("-T", "high.ld")
    assert command.status("run", "k.elf", "--cpu", cpu) == 42


def test_what_a_core_cannot_do_is_refused(command, monkeypatch):
    build(command, "return 0;")
    for backend in ("model", "icarus"):
        command.refuses(
            "run", "k.elf", "--cpu", "vexriscv", "--backend", backend, because="only with the backend verilator"
        )
    with pytest.raises(ValueError, match="cpu must be one of emulator, vexriscv, picorv32, not 'z80'"):
        run_kernel("k.elf", cpu="z80")
    image = bytearray(Path("k.elf").read_bytes())
    image[36] |= 1
    Path("compressed.elf").write_bytes(image)
    command.refuses("run", "compressed.elf", "--cpu", "picorv32", because="compressed instructions")
    monkeypatch.setitem(sys.modules, "pythondata_cpu_picorv32", None)
    command.refuses("run", "k.elf", "--cpu", "picorv32", because="the package pythondata-cpu-picorv32")


@both_cores
def test_the_top_level_compiles_with_the_real_tile_and_leaves_no_input_floating(tmp_path, cpu):
    (tmp_path / "tile.v").write_text(design_of(DEFAULT).text)
    files = [CORES[cpu].verilog(), real_core.SYSTEM / f"cpu_{cpu}.v", real_core.SYSTEM / "bwgmma_system.v", "tile.v"]
    tool = tools.find(tools.ICARUS)
    command = [tool.path, "-g2005", "-Wportbind", "-Wimplicit", "-tnull", "-s", "bwgmma_system", *files]
    assert process.run(command, cwd=tmp_path, env=tool.environment()).strip() == ""
