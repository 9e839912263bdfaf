"""Compiled kernels under `bwgmma run`."""

import hashlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import bwgmma
from bwgmma.firmware.c_header import c_name
from bwgmma.model.tile.isa import INSTRUCTIONS, instruction_of
from bwgmma.rtl.export.header import options_of
from bwgmma.runner.compiler import FLAGS, KERNELS
from bwgmma.runner.elf import read_kernel
from bwgmma.runner.run import run_kernel
from bwgmma.tb.toolchain import process, tools
from tests.support.oracles import same_bits
from tests.support.paths import ROOT, STORED
from tests.support.tiles import DEFAULT, SMALL

both_backends = pytest.mark.parametrize("backend", ["model", "verilator"])


def run(command, name, backend, config, *symbols):
    command("compile", KERNELS / name, "-o", "kernel.elf")
    dumps = (f"--dump={symbol}" for symbol in symbols)
    report = command.json("run", "kernel.elf", "--backend", backend, *options_of(config), *dumps)
    assert report["status"] == 0 and ("cycles" in report) == (backend != "model")
    return [np.uint32(report["dumps"][symbol]) for symbol in symbols]


@both_backends
@pytest.mark.parametrize(
    ("name", "config", "value"),
    [("gemm_fp8.c", DEFAULT, 65), ("handover_fp8.c", DEFAULT, 1), ("handover_fp16.c", SMALL, 1)],
)
def test_documented_kernels(command, name, config, value, backend):
    [out] = run(command, name, backend, config, "out")
    assert out.view(np.float32).tolist() == [value] * 256


def test_the_fp16_kernel_needs_its_reset_format(command):
    command("compile", KERNELS / "handover_fp16.c", "-o", "kernel.elf")
    assert command.status("run", "kernel.elf") == 2
    assert "3f800000 3f800000" in command("run", "kernel.elf", "--format", "fp16", "--dump", "out")


@both_backends
@pytest.mark.parametrize("config", [DEFAULT, SMALL], ids=["e4m3", "fp16"])
def test_varied_data_and_a_true_softmax(command, config, backend):
    fmt = config.reset_format
    q, k, v, bias, scores, p, out = run(
        command, "varied.c", backend, config, "q", "k", "v", "bias", "scores", "p", "out"
    )
    q, k, v, p = (words.reshape(-1, 256).view(fmt.dtype)[:, :512] for words in (q, k, v, p))
    wanted = bwgmma.gemm(q.reshape(16, 32), k.reshape(2, 32, 16), bias.view(np.float32).reshape(2, 16, 16))
    same_bits(scores, wanted.ravel())
    same_bits(p.reshape(16, 32), bwgmma.softmax(np.hstack(list(wanted)), to=fmt.name))
    same_bits(out, bwgmma.gemm(p.reshape(16, 32), v.reshape(32, 16)).ravel())
    assert len(set(out)) > 200


@both_backends
def test_gemm_in_c(command, backend):
    a, b, d = run(command, "gemm.c", backend, DEFAULT, "a", "b", "d")
    same_bits(
        d, bwgmma.gemm(a.view("float8_e4m3fn").reshape(64, 256), b.view("float8_e4m3fn").reshape(256, 128)).ravel()
    )


@both_backends
def test_attention_in_c(command, backend):
    *inputs, out = run(command, "attention.c", backend, DEFAULT, "q", "k", "v", "out")
    q, k, v = (
        words.view("float8_e4m3fn").reshape(-1, 64)[:rows] for words, rows in zip(inputs, (40, 300, 300), strict=True)
    )
    same_bits(out.reshape(-1, 64)[:40], bwgmma.attention(q, k, v, causal=True))


# Three examples as release 4d71dc4 compiled them, with its driver inside, and the SHA-256 of what they gave there.
RELEASED = {
    "varied.elf": {"out": "bef970deb5f3ec93"},
    "driver.elf": {"y": "0fa9f55d1a2eed37", "out": "f4bcba552bfb7268"},
    "layer.elf": {"y": "d504b5171d8ff9a2"},
}


@both_backends
@pytest.mark.parametrize("name", RELEASED)
def test_what_a_release_compiled_still_gives_its_bits(name, backend):
    result = run_kernel(STORED / "released" / name, backend=backend, dump=list(RELEASED[name]))
    assert result.status == 0
    assert {symbol: hashlib.sha256(data).hexdigest()[:16] for symbol, data in result.dumps.items()} == RELEASED[name]


def test_the_guides_programs_print_what_it_shows(command):
    guide = (ROOT / "docs/guides/kernels.md").read_text()
    programs = re.findall(r"```c\n(.*?)```.*?```text\n.*?(\nd:\n.*?)```", guide, re.DOTALL)
    assert len(programs) == 2
    for code, dump in programs:
        Path("k.c").write_text(code)
        command("compile", "k.c", "-o", "k.elf")
        assert command("run", "k.elf", "--dump", "d").endswith(dump)


def build(command, body, before=""):
    Path("kernel.c").write_text(f'#include "bwgmma.h"\n{before}\nint main(void) {{ {body} }}\n')
    command("compile", "kernel.c", "-o", "kernel.elf")


def test_the_header_encodes_every_instruction(command):
    calls = []
    for instruction in INSTRUCTIONS.values():
        operands = ["seed"] * sum(map(bool, (instruction.rd, instruction.rs1, instruction.rs2))) + ["1"] * len(
            instruction.flags
        )
        calls.append(f"{c_name(instruction)}({', '.join(operands)});")
    build(command, " ".join(calls), "volatile uint32_t seed;")
    kernel = read_kernel(Path("kernel.elf"))
    where = kernel.symbol("main")
    [code] = [
        data[where.start - segment.start :][: len(where)] for segment, data in kernel.segments if where.start in segment
    ]
    found = [(word, instruction_of(word)) for word in np.frombuffer(code, "<u4").tolist() if instruction_of(word)]
    assert [instruction.name for _, instruction in found] == list(INSTRUCTIONS)
    assert all(set(instruction.flags_of(word).values()) <= {1} for word, instruction in found)


@both_backends
def test_warps_smem_loads_and_the_exit_status(command, backend):
    worker = 'volatile int sum; void work(void) { __asm__("fence"); sum += bwgmma_warp(); for (;;); }'
    body = """bwgmma_spawn(0x2A, work); while (sum != 9);
        volatile uint8_t *smem = (volatile uint8_t *)BWGMMA_SMEM;
        bwgmma_store_word(BWGMMA_SMEM + 4, 0x01020304); smem[5] = 20;
        bwgmma_set_lanes(3); tmem_st(0, 5);
        return smem[5] + smem[6] + bwgmma_load_word(4) + BWGMMA_REGISTER(BWGMMA_REG_DOT_UNITS);"""
    build(command, body, worker)
    assert command.status("run", "kernel.elf", "--backend", backend) == 20 + 2 + 5 + 16


@both_backends
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("bwgmma(8, 0, BWGMMA_SMEM); return 0;", r"\(bwgmma \w+, \w+, \w+\): tile fault MISALIGNED"),
        ("tcgen05_cb(0, 0x7000000); tmem_ld(0); return 0;", r"\(tcgen05_cb .*tile fault BUS"),
        ("*(volatile int *)(BWGMMA_SMEM + 0x10000) = 1; return 0;", r"\(instruction 0x\w{6}[2a]3\): tile fault RANGE"),
        ("return *(volatile int *)0x7000000;", r"\(instruction 0x\w{6}[08]3\): there is no memory at 0x07000000"),
        ('__asm__(".word 0xFFFFFFFF"); return 0;', r"\(instruction 0xffffffff\): the instruction is illegal"),
        ("bwgmma_set_lanes(0); return 0;", "last warp ended"),
        ("for (;;);", r"limit of 5,000 instructions \(warp 0 at pc"),
    ],
    ids=range(7),
)
def test_a_failing_kernel_is_named_with_its_place(command, backend, body, cause):
    build(command, body)
    command.refuses("run", "kernel.elf", "--backend", backend, "--limit", 5000, because="")
    assert re.search(cause, command.err), command.err


def test_bad_executables_and_sources(command):
    build(command, "return 0;")
    Path("short.elf").write_bytes(Path("kernel.elf").read_bytes()[:200])
    Path("broken.c").write_text("int main(void) { return nothing; }")
    command.refuses("run", sys.executable, because="not for 32-bit RISC-V")
    command.refuses("run", "kernel.c", because="not an ELF file")
    command.refuses("run", "short.elf", because="short.elf")
    command.refuses("run", "kernel.elf", "--dump", "nothing", because="no symbol 'nothing'")
    command.refuses("run", "kernel.elf", "--trace", "t.json", because="needs an RTL backend")
    command.refuses("compile", "broken.c", "-o", "broken.elf", because="undeclared identifier")


def test_a_program_needs_main_or_its_own_start(command):
    Path("none.c").write_text("int mian(void) { return 0; }")
    command.refuses("compile", "none.c", "-o", "none.elf", because="no `main`")
    Path("start.c").write_text('#include "bwgmma.h"\nvoid _start(void) { bwgmma_exit(7); }')
    command("compile", "start.c", "-o", "start.elf")
    assert command.status("run", "start.elf") == 7


def test_a_float_operand_is_passed_as_its_bits(command):
    body = """bwgmma_store_word(0, 1.5f); tmem_st(1, -2.0); bwgmma_store_word(4, 3);
        out[0] = bwgmma_convert_word(0, 1.5f, 0, 0, 0, 0, 0);
        out[1] = bwgmma_convert_word(0, 0x3FC00000, 0, 0, 0, 0, 0);
        out[2] = bwgmma_load_word(0); out[3] = bwgmma_load_word(16); out[4] = bwgmma_load_word(4);
        bwgmma_set_scale(0.125f); return 0;"""
    build(command, body, "uint32_t out[5];")
    assert command.json("run", "kernel.elf", "--dump", "out")["dumps"]["out"] == [0x3C, 0x3C, 0x3FC00000, 0xC0000000, 3]


IN_FLASH = """MEMORY { flash : ORIGIN = 0x20000000, LENGTH = 64K  ram : ORIGIN = 0x80000000, LENGTH = 64K }
SECTIONS {
    .text : { *(.text*) } >flash
    .data : { data_start = .; *(.sdata* .data*) data_end = .; } >ram AT>flash
    data_image = LOADADDR(.data);
    /DISCARD/ : { *(.eh_frame*) }
}"""
COPIES_ITS_DATA = """extern int data_image[], data_start[], data_end[];
volatile int x = 42;
void _start(void) {
    for (volatile int *to = data_start, *from = data_image; to < data_end;) *to++ = *from++;
    __asm__ volatile("mv a0, %0; li a7, 93; ecall" : : "r"(x));
}"""


def test_segments_are_loaded_at_their_physical_addresses(command):
    Path("flash.ld").write_text(IN_FLASH)
    Path("start.c").write_text(COPIES_ITS_DATA)
    zig = tools.find(tools.ZIG)
    process.run([zig.path, "cc", *FLAGS, "-T", "flash.ld", "start.c", "-o", "k.elf"], env=zig.environment())
    assert command.status("run", "k.elf", "--dump", "x=x.npy", "--dump", "x=x.npz") == 42
    assert np.load("x.npy").tolist() == np.load("x.npz")["x"].tolist() == [42, 0, 0, 0]


def test_an_executable_without_physical_addresses_runs_at_its_virtual_ones(command):
    build(command, "return x;", "volatile int x = 42;")
    image = bytearray(Path("kernel.elf").read_bytes())
    first, count = int.from_bytes(image[28:32], "little"), image[44]
    np.frombuffer(image, "<u4", 8 * count, first)[3::8] = 0
    Path("kernel.elf").write_bytes(image)
    assert command.status("run", "kernel.elf") == 42
