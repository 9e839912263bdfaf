"""The banks, for any requests: a small memory with the structure of TMEM, and one with SMEM's."""

import functools
from collections.abc import Callable

from assurance.prover import Claim, exported, monitor
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.tile.memory.banks import PATIENCE_BITS, BankedMemory

ADDRESS_BITS = 3
BANK_BITS = ((0,), (1, 2))
WIDTHS = {"tmem": {"read": (2, 1), "write": (2, 1)}, "smem": {"read": (2, 1), "write": (1, 1)}}
WITNESS = f"input [{ADDRESS_BITS - 1}:0] witness"
LONGEST_WAIT = 2**PATIENCE_BITS + 6


def _ports(memory: str) -> list[tuple[str, int]]:
    return [(f"{kind}{n}", width) for kind, widths in WIDTHS[memory].items() for n, width in enumerate(widths)]


def _followed(memory: str) -> list[str]:
    """Of the fragment `at`, the lowest bit is watched. A write's mark has that bit, and a read's its place."""
    lines = [
        "power_on reset(clk, rst);",
        f"reg [{ADDRESS_BITS - 1}:0] at; always @(posedge clk) if (rst) at <= witness;",
    ]
    for port, width in _ports(memory):
        request, place = f"{port}_request", f"{port}_place"
        has, value = (f"{request}_wanted >> {place}", f"{place}[0]")
        if port.startswith("write"):
            has, value = (
                f"{request}_strobes >> 16 * {place}[0]",
                f"{request}_data[{place}[0] ? {128 * width - 128} : 0]",
            )
        lines += [
            f"wire [{ADDRESS_BITS - 1}:0] {place} = at - {request}_address;",
            f"wire {port}_served, {port}_waits, {port}_has, {port}_bit, {port}_wants = {has};",
            f"holds_one {port}(clk, rst, {request}_valid, {request}_ready,",
            f"  {{{place} < {width} && {port}_wants, {value}}},",
            f"  {port}_served, {port}_waits, {{{port}_has, {port}_bit}});",
        ]
    return lines


def _serves_once(memory: str, design: Design) -> str:
    """Each request is answered once, and a read gives what the last write before it gave."""
    lines, wrong = [*_followed(memory), "reg is_known = 0, value = 0;"], []
    writes = [port for port, _ in _ports(memory) if port.startswith("write")]
    for port in writes:
        lines.append(f"wire {port}_hits = {port}_served && {port}_has;")
        wrong.append(f"{port}_written != {port}_served")
    hit = " || ".join(f"{port}_hits" for port in writes)
    written = " || ".join(f"({port}_hits && {port}_bit)" for port in writes)
    lines.append(f"always @(posedge clk) if ({hit}) {{is_known, value}} <= {{1'b1, {written}}};")
    for port, width in _ports(memory)[: -len(writes)]:
        now = f"{port}_served, {port}_served && {port}_has && is_known && !({hit}), {port}_bit"
        lines.append(f"reg [2:0] {port}_due = 0; always @(posedge clk) {port}_due <= {{{now}}};")
        got = f"{port}_data[{port}_due[0] ? {128 * width - 128} : 0]"
        wrong += [f"{port}_arrived != {port}_due[2]", f"({port}_due[1] && {got} != value)"]
    return monitor(
        design, "\n".join([*lines, f"assign bad = !rst && ({' || '.join(wrong)});"]), inputs=WITNESS, tied={"rst": ""}
    )


def _starves_none(memory: str, design: Design) -> str:
    """With one port, waits start anew if a write meets a read of its fragment, which the scoreboard rules out."""
    ports, lines = [port for port, _ in _ports(memory)], ["power_on reset(clk, rst);"]
    for port in ports:
        request = ", ".join(f"{port}_request_{name}" for name in ("valid", "ready", "address"))
        lines.append(f"wire {port}_served, {port}_waits, {port}_starves; wire [{ADDRESS_BITS - 1}:0] {port}_at;")
        lines.append(
            f"holds_one #({ADDRESS_BITS}) {port}(clk, rst, {request}, {port}_served, {port}_waits, {port}_at);"
        )
    reads, writes = _ports(memory)[:2], ports[2:]
    meetings = [f"({x}_served && {x}_at - {y}_at < {ADDRESS_BITS}'d{width})" for x in writes for y, width in reads]
    lines.append(f"wire breaks_order = {' || '.join(meetings) if memory == 'smem' else 0};")
    lines += [f"passes #({LONGEST_WAIT}) {x}_wait(clk, {x}_waits && !breaks_order, {x}_starves);" for x in ports]
    lines.append(f"assign bad = {' || '.join(f'{port}_starves' for port in ports)};")
    return monitor(design, "\n".join(lines), tied={"rst": ""})


def _memory(name: str) -> Callable[[], Design]:
    return exported(
        lambda: BankedMemory(2**ADDRESS_BITS, BANK_BITS, WIDTHS[name]["read"], WIDTHS[name]["write"], name == "smem")
    )


BOUNDS = {"tmem-once": 8}  # ABC finds no proof of that one for all time.
CLAIMS = {
    f"{name}-{what}": Claim(
        _memory(name), functools.partial(check, name), fault, quick=False, cycles=BOUNDS.get(f"{name}-{what}")
    )
    for name in WIDTHS
    for what, check, fault in (
        ("once", _serves_once, (r"assign r0_meets1 = .*;", "assign r0_meets1 = 0;")),
        ("fair", _starves_none, (r"assign r1_urgent = .*;", "assign r1_urgent = 0;")),
    )
}
