"""The C driver, from the programs that call it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import bwgmma
from benchmarks import c_jobs, system
from bwgmma.firmware.runtime import c_files
from bwgmma.model.formats import FORMATS
from bwgmma.model.tile.isa import Fault
from bwgmma.model.tile.jobs import STOPPED, Op, encode, job_sizes
from bwgmma.model.tile.registers import BUSY
from bwgmma.runner.compiler import KERNELS
from bwgmma.runner.run import run_kernel
from bwgmma.tb.toolchain import process, tools
from tests.support.driver import SYSTEMS, Checked
from tests.support.tiles import DEFAULT, EVERYTHING

RUNNING = -1
every_system = pytest.mark.parametrize("options", SYSTEMS.values(), ids=SYSTEMS)


@every_system
def test_ragged_jobs_on_operands_as_they_lie_change_only_their_results(rng, options):
    calls = Checked(rng)
    for m, n, k in [(1, 1, 1), (17, 35, 33), (50, 150, 290), (3, 300, 70), (5, 7, 0), (0, 4, 4)]:
        for transposed in (False, True):
            calls.blocking("gemm", calls.gemm(m, n, k, transposed=transposed, with_c=transposed == (m % 2 == 1)))
    calls.blocking("gemm", calls.gemm(20, 21, 40, batch=3, with_c=True))
    calls.blocking("gemm", calls.gemm(20, 21, 40, batch=2, shares_b=True) | {"short_bursts": True})
    calls.blocking("attention", calls.attention(1, 1, 1, 1))
    calls.blocking("attention", calls.attention(3, 0, 5, 6, heads=2))
    calls.blocking("attention", calls.attention(37, 150, 50, 21, causal=True))
    calls.blocking("attention", calls.attention(40, 21, 20, 33, batch=2, heads=3, causal=True, block=7, scale=0.3))
    calls.check(**options)


@pytest.mark.parametrize("system", ["model", "vexriscv"])
def test_attention_with_groups_windows_and_biases(rng, system):
    calls = Checked(rng)
    calls.blocking("attention", calls.attention(1, 150, 32, 40, batch=2, heads=6, key_heads=2, window=20, bf16=True))
    calls.blocking("attention", calls.attention(20, 40, 256, 200, heads=2, key_heads=1, window=99))
    calls.blocking("attention", calls.attention(2, 0, 5, 6, heads=2, key_heads=1, bf16=True))
    for queries, shape in ((3, (2, 1, 3, 45)), (3, (1, 4, 1, 45)), (20, (2, 4, 20, 45)), (20, (1, 1, 1, 45))):
        options = {"bias": rng.normal(size=shape).astype(np.float32), "causal": True, "block": 20}
        calls.blocking("attention", calls.attention(queries, 45, 16, 16, batch=2, heads=4, key_heads=2, **options))
    calls.check(**SYSTEMS[system])


@pytest.mark.parametrize("system", ["model", "vexriscv"])
def test_keys_before_the_window_may_hold_anything(rng, system):
    calls = Checked(rng)
    for queries, keys, window, options in (
        (1, 40, 5, {}),
        (3, 300, 140, {"heads": 4, "key_heads": 2}),
        (37, 150, 20, {"block": 50, "batch": 2}),
        (20, 45, 7, {"bias": rng.normal(size=(1, 1, 20, 45)).astype(np.float32)}),
    ):
        fields = calls.attention(queries, keys, 24, 40, window=window, **options)
        for name in "kv":
            fields[name].within(calls.arena)[..., : keys - queries - window + 1, :] = np.nan
        calls.blocking("attention", fields)
    calls.check(**SYSTEMS[system])


@pytest.mark.parametrize(("system", "to"), [("model", "e5m2"), ("emulator", "e4m3")])
def test_keys_behind_a_bias_of_minus_infinity_may_hold_anything(rng, system, to):
    """Each head sees four equal keys, so its result is the exact mean of their values. A key of 8 scores +Inf."""
    calls, heads, keys = Checked(rng), 3, 150
    sees = rng.permuted(np.tile(np.arange(keys) < 4, (heads, 1)), axis=1)[..., None]
    k = np.where(sees, 0, rng.choice([np.nan, np.inf, 8], (heads, keys, 1))).repeat(16, axis=2)
    v = np.where(sees, rng.integers(-4, 5, (heads, keys, 16)), rng.choice([np.nan, np.inf, -np.inf], (heads, keys, 16)))
    bias = np.where(sees, 0, -np.inf).astype(np.float32).mT
    for queries in (1, 20):
        wanted = v.mean(axis=1, keepdims=True, where=sees).repeat(queries, axis=1).astype(np.float32)
        arrays = {"q": np.ones((heads, queries, 16)), "k": k, "v": v}
        fields = {name: calls.place(x.astype(FORMATS[to].dtype)) for name, x in arrays.items()}
        fields |= {f"{name}_format": f"BWGMMA_{to.upper()}" for name in arrays}
        fields |= {"queries": queries, "keys": keys, "head_size": 16, "heads": heads, "scale": 1e38}
        calls.results.append((out := calls.place(np.zeros_like(wanted)), wanted))
        strides = f"{{BWGMMA_SHARED, {(placed := calls.place(bias)).strides[0]}, 0}}"
        calls.blocking("attention", fields | {"out": out, "bias": placed, "bias_strides": strides})
    calls.check(**SYSTEMS[system], tile=DEFAULT if to == "e4m3" else EVERYTHING)


def test_e4m3_may_be_named_in_jobs_and_in_settings_whichever_header_comes_first(command):
    body = """BWGMMA_ALIGNED uint8_t a[16] = {0x40, 0x38}, d[16];
    int main(void) {
        bwgmma_set_a_format(BWGMMA_E5M2), bwgmma_set_a_format(BWGMMA_E4M3), bwgmma_set_convert_to(BWGMMA_E4M3);
        bwgmma_wait();
        bwgmma_gemm_job job = {.m = 1, .n = 1, .k = 16, .a = a, .b = a, .d = d, .b_transposed = true};
        job.a_format = job.b_format = job.d_format = BWGMMA_E4M3, job.d_recipe = BWGMMA_UNSCALED;
        return BWGMMA_REGISTER(BWGMMA_REG_SETTING_A_FORMAT) != BWGMMA_CODE(BWGMMA_E4M3) || bwgmma_gemm(&job);
    }"""
    for headers in (("bwgmma.h", "bwgmma_driver.h"), ("bwgmma_driver.h", "bwgmma.h")):
        Path("k.c").write_text("".join(f'#include "{name}"\n' for name in headers) + body)
        command("compile", "k.c", "-o", "k.elf")
        assert not command.err
        assert command.json("run", "k.elf", "--dump", "d")["dumps"]["d"] == [0x4A, 0, 0, 0]  # 5.0
    Path("k.c").write_text('#include "bwgmma.h"\nint main(void) { return BWGMMA_E4M3; }')
    command("compile", "k.c", "-o", "k.elf")
    assert command.status("run", "k.elf") == FORMATS["e4m3"].port_code


@pytest.mark.parametrize("system", ["model", "vexriscv"])
def test_the_short_way_gives_the_same_bits_on_both_sides_of_its_small_programs_limit(rng, system):
    calls = Checked(rng)
    for m, n, k in [(64, 64, 64), (33, 49, 31), (16, 17, 32), (65, 64, 64), (64, 65, 64), (64, 64, 65)]:
        for transposed in (False, True):
            calls.blocking("gemm", calls.gemm(m, n, k, transposed=transposed))
    calls.check(**SYSTEMS[system])


def test_fields_left_at_zero_mean_dense_arrays_and_the_usual_scale(rng):
    calls = Checked(rng)
    a, b, (q, k, v) = calls.fp8(2, 5, 48), calls.fp8(2, 48, 16), calls.fp8(3, 2, 3, 150, 48)
    d, out = calls.place(np.zeros((2, 5, 16), np.float32)), calls.place(np.zeros(q.shape, np.float32))
    calls.results += [(d, bwgmma.gemm(a, b)), (out, bwgmma.attention(q, k, v))]
    calls.blocking("gemm", {"m": 5, "n": 16, "k": 48, "batch": 2, "a": calls.place(a), "b": calls.place(b), "d": d})
    sizes = {"queries": 150, "keys": 150, "head_size": 48, "batch": 2, "heads": 3, "out": out}
    calls.blocking("attention", sizes | {name: calls.place(x) for name, x in zip("qkv", (q, k, v), strict=True)})
    calls.check()


def test_a_dense_batch_steps_over_the_strides_that_are_given_even_for_one_row_or_head(rng):
    calls = Checked(rng)
    a, b, (q, k, v) = calls.fp8(3, 1, 20), calls.fp8(3, 20, 16), calls.fp8(3, 2, 1, 1, 16)
    d, out = calls.place(np.zeros((3, 1, 16), np.float32)), calls.place(np.zeros(q.shape, np.float32))
    calls.results += [(d, bwgmma.gemm(a, b)), (out, bwgmma.attention(q, k, v))]
    sizes = {"m": 1, "n": 16, "k": 20, "batch": 3, "lda": 48}
    calls.blocking("gemm", sizes | {"a": calls.place(a, [1]), "b": calls.place(b), "d": d})
    sizes = {"queries": 1, "keys": 1, "head_size": 16, "batch": 2, "v_strides": "{0, 48, 0}"}
    calls.blocking(
        "attention", sizes | {"q": calls.place(q), "k": calls.place(k), "v": calls.place(v, [0, 2]), "out": out}
    )
    calls.check()


def test_c_may_be_d_and_heads_may_lie_side_by_side_in_a_row(rng):
    calls = Checked(rng)
    a, b, c = calls.fp8(70, 40), calls.fp8(40, 200), rng.normal(size=(70, 200)).astype(np.float32)
    left, right, d = map(calls.place, (a, b, c))
    calls.results.append((d, bwgmma.gemm(a, b, c)))
    calls.blocking("gemm", {"m": 70, "n": 200, "k": 40, "a": left, "b": right, "c": d, "d": d, "lda": 48, "ldb": 208})
    q, (k, v) = calls.fp8(40, 3, 32), calls.fp8(2, 60, 32)
    out = calls.place(np.zeros(q.shape, np.float32))
    calls.results.append((out, bwgmma.attention(q.swapaxes(0, 1), k, v).swapaxes(0, 1)))
    fields = {"queries": 40, "keys": 60, "head_size": 32, "heads": 3, "q": calls.place(q), "out": out}
    fields |= {"k": calls.place(k), "v": calls.place(v), "q_strides": "{96, 32, 0}", "out_strides": "{96, 32, 0}"}
    calls.blocking("attention", fields | dict.fromkeys(("k_strides", "v_strides"), "{0, BWGMMA_SHARED, 0}"))
    calls.check(backend="verilator")


@every_system
def test_a_refused_job_writes_nothing_and_the_next_one_is_right(rng, options):
    calls = Checked(rng)
    gemm, attention = calls.gemm(20, 20, 20), calls.attention(20, 20, 16, 16, heads=2)
    calls.results.clear()
    for change, cause, field in [
        ({"a": f"{gemm['a']} + 8"}, Fault.MISALIGNED, "a"),
        ({"d": f"{gemm['d']} + 4"}, Fault.MISALIGNED, "d"),
        ({"lda": 0}, Fault.MISALIGNED, "lda"),
        ({"ldd": 22}, Fault.MISALIGNED, "ldd"),
        ({"batch": 2, "b_batch_stride": 1000}, Fault.MISALIGNED, "b_batch_stride"),
        ({"ldb": 16}, Fault.VALUE, "ldb"),
        ({"b": 0}, Fault.VALUE, "b"),
        ({"m": 1 << 28}, Fault.VALUE, "m"),
        ({"batch": 2, "d_batch_stride": "BWGMMA_SHARED"}, Fault.VALUE, "d_batch_stride"),
        ({"ldd": 1 << 30}, Fault.VALUE, "ldd"),
        ({"b": "(void *)0xFEFFFFF0"}, Fault.RANGE, "b"),
        ({"a_format": FORMATS["fp16"].port_code}, Fault.FORMAT, "a_format"),
        ({"b_format": 200}, Fault.FORMAT, "b_format"),
        ({"d_format": FORMATS["fp16"].port_code}, Fault.FORMAT, "d_format"),
        ({"d_format": "BWGMMA_E4M3"}, Fault.FORMAT, "d_format"),
        ({"c": gemm["d"], "c_format": "BWGMMA_E4M3"}, Fault.FORMAT, "c_format"),
        ({"d": "(void *)0xFEFFFFF0"}, Fault.RANGE, "d"),
        ({"m": 17, "ldd": 1 << 26}, Fault.RANGE, "d"),  # The last row would wrap around to the first.
        ({"d": "(void *)0x70000000"}, Fault.BUS, None),
    ]:
        calls.refused("gemm", gemm | change, cause, field)
    for change, cause, field in [
        ({"head_size": 257}, Fault.VALUE, "head_size"),
        ({"head_size": 0}, Fault.VALUE, "head_size"),
        ({"keys": 300, "block": 257}, Fault.VALUE, "block"),
        ({"scale": -1}, Fault.VALUE, "scale"),
        ({"k_strides": "{24, 0, 0}"}, Fault.MISALIGNED, "k_strides.row"),
        ({"v_format": 1}, Fault.FORMAT, "v_format"),
        ({"out_format": "BWGMMA_FP16"}, Fault.FORMAT, "out_format"),
        ({"out_format": "BWGMMA_E4M3"}, Fault.FORMAT, "out_format"),
        ({"out_strides": "{0, BWGMMA_SHARED, 0}"}, Fault.VALUE, "out_strides.head"),
        ({"heads": 7, "key_heads": 2}, Fault.VALUE, "key_heads"),
        ({"key_heads": 4}, Fault.VALUE, "key_heads"),
        ({"bias": attention["k"], "scale": -1}, Fault.VALUE, "scale"),
        ({"bias": attention["k"], "bias_strides": "{16, 0, 0}"}, Fault.VALUE, "bias_strides.row"),
        ({"bias": attention["k"], "bias_strides": "{22, 0, 0}"}, Fault.MISALIGNED, "bias_strides.row"),
        ({"bias": attention["k"], "block": 7}, Fault.MISALIGNED, "block"),
    ]:
        calls.refused("attention", attention | change, cause, field)
    calls.blocking("gemm", calls.gemm(20, 20, 20))
    calls.check(**options)


TASKS = "bwgmma_task first, second, third; uint32_t place;"


@every_system
def test_tasks_follow_one_another_without_the_host(rng, options):
    calls = Checked(rng, TASKS)
    one = calls.gemm(40, 40, 700)
    # The second adds to what the first has just stored.
    a, b = calls.fp8(1, 40, 16), calls.fp8(16, 40)
    d, sums = calls.results.pop()
    calls.results.append((d, bwgmma.gemm(a, b, sums)))
    two = {"m": 40, "n": 40, "k": 16, "a": calls.place(a), "b": calls.place(b), "ldb": 48, "c": d, "d": d}
    calls.expect(f"bwgmma_prepare_gemm(&first, {calls.job('gemm', one)})")
    calls.expect(f"bwgmma_prepare_gemm(&second, {calls.job('gemm', two | dict.fromkeys(('ldc', 'ldd'), one['ldd']))})")
    calls.expect(f"bwgmma_prepare_attention(&third, {calls.job('attention', calls.attention(20, 40, 16, 16))})")
    calls.expect("(first.next = &second, second.next = &third, bwgmma_start(&first))")
    calls.expect("bwgmma_start(&third)", RUNNING)
    calls.expect(f"bwgmma_gemm({calls.job('gemm', one)})", RUNNING)
    calls.expect("bwgmma_finish()")
    calls.expect("bwgmma_poll()")
    calls.check(**options)


@every_system
def test_a_chain_names_the_task_that_failed_and_an_endless_one_can_be_stopped(rng, options):
    calls = Checked(rng, TASKS)
    good, skipped = calls.gemm(20, 20, 20), calls.gemm(20, 20, 20)
    calls.results.pop()
    for task, fields in (("first", good), ("second", good | {"d": "(void *)0x70000000"}), ("third", skipped)):
        calls.expect(f"bwgmma_prepare_gemm(&{task}, {calls.job('gemm', fields)})")
    calls.expect("(first.next = &second, second.next = &third, bwgmma_start(&first), bwgmma_finish())", Fault.BUS)
    calls.expect("bwgmma_failed_task(&place) == &second && (first.program[place] & 31) == 3", 1)  # An ISSUE.
    calls.expect("(first.next = &first, bwgmma_start(&first), bwgmma_poll())", RUNNING)
    calls.expect("bwgmma_stop()", STOPPED)
    calls.blocking("gemm", good)
    calls.check(**options)


FOREIGN_JOB = f"""#include "bwgmma.h"
BWGMMA_ALIGNED const uint32_t endless[4] = {{{encode(Op.JUMP, target=0)}}};
static uint32_t start_by_hand(void) {{
    BWGMMA_REGISTER(BWGMMA_REG_JOB_RECORD) = BWGMMA_REGISTER(BWGMMA_REG_JOB_PROGRAM) = BWGMMA_ADDRESS(endless);
    BWGMMA_REGISTER(BWGMMA_REG_JOB_START) = {job_sizes(4, 4)};
    return BWGMMA_REGISTER(BWGMMA_REG_STATUS);
}}
"""


@every_system
def test_a_stop_ends_jobs_that_the_driver_did_not_start(rng, options):
    calls = Checked(rng, FOREIGN_JOB)
    calls.expect("bwgmma_stop()")
    calls.expect("(start_by_hand(), start_by_hand())", BUSY)
    calls.expect("bwgmma_stop()", STOPPED)
    calls.expect("BWGMMA_REGISTER(BWGMMA_REG_STATUS)")
    calls.blocking("gemm", calls.gemm(20, 20, 20))
    calls.check(**options)


@pytest.mark.filterwarnings("error")  # An error in a callback of the emulator must not print a traceback.
@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("return bwgmma_finish();", "the limit of 20,000 instructions"),
        ("for (;;);", "the limit of 20,000 instructions"),
        ("bwgmma_wait(); return 0;", "a job was still running after 20,000 cycles"),
        ("return *(volatile int *)BWGMMA_SMEM;", "a job was still running after 20,000 cycles"),
        ("return 0;", "a job was still running 20,000 cycles after the kernel's end"),
    ],
    ids=range(5),
)
def test_the_limit_ends_a_circular_chain(command, monkeypatch, then, cause):
    monkeypatch.setattr("bwgmma.runner.warps.WAIT_LIMITS", range(1, 1 << 32))
    Path("k.c").write_text(f"""#include "bwgmma.h"
        #include "bwgmma_driver.h"
        BWGMMA_ALIGNED uint32_t a[4], d[4];
        bwgmma_task task;
        int main(void) {{
            bwgmma_prepare_gemm(&task, &(bwgmma_gemm_job){{.m = 1, .n = 1, .k = 1, .a = a, .b = a, .d = d}});
            task.next = &task, bwgmma_start(&task);
            {then}
        }}""")
    command("compile", "k.c", "-o", "k.elf")
    command.refuses("run", "k.elf", "--limit", 20000, because=cause)
    command.refuses("run", "k.elf", "--limit", 20000, "--backend", "verilator", because="")
    assert re.search("20,?000", command.err)


def test_the_example_is_compiled_once_and_gives_the_models_bits_on_every_cpu(command):
    command("compile", KERNELS / "driver.c", "-o", "k.elf")
    for options in SYSTEMS.values():
        result = run_kernel("k.elf", dump=["x", "weights", "qkv", "y", "out"], **options)
        x, weights, qkv = (np.frombuffer(result.dumps[name], "float8_e4m3fn") for name in ("x", "weights", "qkv"))
        y = bwgmma.gemm(x.reshape(20, -1)[:, :100], weights.reshape(40, -1)[:, :100].T)
        out = bwgmma.attention(*qkv.reshape(3, 24, 32), causal=True)
        assert (result.status, result.dumps["y"], result.dumps["out"]) == (0, y.tobytes(), out.tobytes())


HOOKS = """
uint32_t cleaned, invalidated, late;
static void clean(const void *start, size_t bytes) { cleaned += (uintptr_t)start - (uintptr_t)arena < 999 ? bytes : 0; }
static void invalidate(void *start, size_t bytes) { invalidated += bytes, late = ((float *)start)[0] == 32; }
static uint32_t translate(const void *start) { return (uint32_t)start & 0x3FFFFFFF; }
"""


def test_the_hooks_see_every_operand_and_translate_its_address(rng):
    calls = Checked(rng, HOOKS)
    ones, d = calls.place(bwgmma.convert(np.ones((4, 32)))), calls.place(np.zeros((4, 4), np.float32))
    calls.results.append((d, np.full((4, 4), 32, np.float32)))
    fields = {"m": 4, "n": 4, "k": 32, "a": ones, "b": f"{ones} + 0x40000000", "d": d, "b_transposed": True}
    calls.expect(
        "(bwgmma_hooks.clean = clean, bwgmma_hooks.invalidate = invalidate, bwgmma_hooks.translate = translate, 0)"
    )
    calls.blocking("gemm", fields)
    calls.expect("cleaned", 4 * 32 + 64)
    calls.expect("invalidated + late", 65)
    calls.check()


STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror", "-ffreestanding", "-c")


@pytest.mark.parametrize("level", ["-O0", "-Os", "-O2"])
@pytest.mark.parametrize("compiler", ["gcc", "riscv32", "thumb"])
def test_it_compiles_without_warnings_or_a_library(tmp_path, compiler, level):
    for name, text in c_files().items():
        (tmp_path / name).write_text(text)
    if compiler == "gcc":
        if not (gcc := shutil.which("gcc")):
            pytest.skip("there is no gcc on PATH")
        start, environment = [gcc, "-fno-pie", "-fno-stack-protector"], None
    else:
        zig = tools.find(tools.ZIG)
        target = {"riscv32": "none -mcpu=generic_rv32+m", "thumb": "eabi -mcpu=cortex_m3"}[compiler]
        start = [zig.path, "cc", "-target", *f"{compiler}-freestanding-{target}".split(), "-fno-sanitize=all"]
        start, environment = [*start, "-fno-stack-protector", "-fno-unwind-tables"], zig.environment()
    known = {""}
    for part, function in (("driver", "bwgmma_gemm"), ("runtime", "bwgmma_load")):
        process.run([*start, *STRICT, level, f"bwgmma_{part}.c", "-o", "part.o"], cwd=tmp_path, env=environment)
        with (tmp_path / "part.o").open("rb") as file:
            elf = ELFFile(file)
            symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
            size = sum(each["sh_size"] for each in elf.iter_sections() if each.name.startswith((".text", ".rodata")))
        assert {each.name for each in symbols if each["st_shndx"] == "SHN_UNDEF"} <= known
        known |= {each.name for each in symbols}
        assert function in known and (part == "driver" or level == "-O0" or size <= 16 << 10)


def test_a_program_that_does_not_call_it_keeps_its_names_and_definitions(command):
    Path("k.c").write_text("int bwgmma_start = ROW; int main(void) { return bwgmma_start; }")
    command("compile", "k.c", "-D", "ROW=3", "-o", "k.elf")
    assert command.status("run", "k.elf") == 3


def in_both_layouts(figure, shape, **options):
    return min(figure(c_jobs.gemm(*shape, transposed=transposed), **options) for transposed in (False, True))


behind_each_dram = pytest.mark.parametrize("memory", ["ddr3", pytest.param("dram", marks=pytest.mark.slow)])


@behind_each_dram
def test_use_of_peak_on_a_real_core(memory):
    for shape, share in (((512, 512, 512), 0.98), ((256, 256, 256), 0.89), ((272, 240, 288), 0.90)):
        assert in_both_layouts(system.use_of_peak, shape, memory=memory) >= share
    for shape in system.DECODING:
        assert in_both_layouts(system.bytes_a_cycle, shape, memory=memory) >= {"ddr3": 14.3, "dram": 14.8}[memory]


@behind_each_dram
def test_attentions_use_of_peak_on_a_real_core(memory):
    assert system.use_of_peak(c_jobs.attention(512, 512), memory=memory) >= 0.93
    assert system.use_of_peak(c_jobs.attention(512, 512, causal=True), memory=memory) >= 0.80


def test_the_cheapest_call_on_a_real_core():
    assert system.cycles_of(c_jobs.gemm(1, 16, 16)) <= 1_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "share"), [({"cpu": "picorv32"}, 0.97), ({"memory": "dram", "latency": 200}, 0.93)]
)
def test_use_of_peak_on_a_slower_core_or_memory(options, share):
    assert in_both_layouts(system.use_of_peak, system.LARGE, **options) >= share
