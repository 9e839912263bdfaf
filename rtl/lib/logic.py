"""Small combinational parts. They work on whole words, which keeps simulation fast."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value

COMPARED_BITS = 8


def named(m: Module, name: str, value: Any) -> Any:
    """A wire for the value. Amaranth would otherwise build an expression again at each use."""
    wire = Signal.like(value, name=name)
    m.d.comb += wire.eq(value)
    return wire


def resized(value: Value, width: int) -> Value:
    """Cut, or extended with zeros."""
    return Cat(value, Const(0, max(width - len(value), 0)))[:width]


def invert_if(condition: Value, value: Value) -> Value:
    return Mux(condition, ~value, value)


def one_hot_select(cases: Iterable[tuple[Value, Value | int]]) -> Value:
    """The value whose condition holds. At most one may; none gives 0."""
    return reduce(lambda x, y: x | y, (Mux(condition, value, 0) for condition, value in cases))


def carry_save(m: Module, name: str, rows: Sequence[Value], *, down_to: int, width: int) -> list[Value]:
    """Fewer rows with the same sum modulo 2^width, by levels of full adders."""
    rows = list(rows)
    level = 0
    while len(rows) > down_to:
        adders = min(len(rows) // 3, len(rows) - down_to)
        sums, carries = [], []
        for n in range(adders):
            x, y, z = rows[3 * n : 3 * n + 3]
            odd = named(m, f"{name}_l{level}_odd{n}", x ^ y)
            sums.append(named(m, f"{name}_l{level}_sum{n}", odd ^ z))
            carry = Cat(Const(0, 1), (x & y) | (odd & z))
            carries.append(named(m, f"{name}_l{level}_carry{n}", carry[:width]))
        rows = rows[3 * adders :] + carries + sums
        level += 1
    return rows


def count_ones(m: Module, name: str, bits: Sequence[Value]) -> Value:
    width = len(bits).bit_length()
    first, second = carry_save(m, name, bits, down_to=2, width=width)
    return named(m, name, (first + second)[:width])


def is_less(x: Value, y: Value) -> Value:
    """`x < y` for unsigned values of one width, as a tree. Synthesis would turn a wide comparison into a ripple."""
    if len(x) <= COMPARED_BITS:
        return x < y
    half = len(x) // 2
    return Mux(x[half:] == y[half:], is_less(x[:half], y[:half]), is_less(x[half:], y[half:]))


def leading_zeros(m: Module, name: str, value: Value) -> Value:
    """How many zeros stand above the highest one, in logarithmic depth. Undefined for zero."""
    if len(value) <= 2:
        return ~value[-1] if len(value) == 2 else Const(0, 0)
    half = 1 << (len(value) - 1).bit_length() - 1
    high, low = value[-half:], value[:-half]
    high_empty = named(m, f"{name}_empty", ~high.any())
    count = Mux(high_empty, leading_zeros(m, f"{name}0", low), leading_zeros(m, f"{name}1", high))
    return named(m, name, Cat(count, high_empty))


def shift_right_sticky(
    m: Module, name: str, value: Value, amount: Value, *, coarse_first: bool = True
) -> tuple[Value, Value]:
    """`value >> amount`, and whether any one fell off the end.

    Fine steps first is the smaller circuit when most of the value's low bits are constant zeros.
    """
    lost = []
    for bit in sorted(range(len(amount)), reverse=coarse_first):
        step = 1 << bit
        lost.append(amount[bit] & value[:step].any())
        value = named(m, f"{name}_by{step}", Mux(amount[bit], value[step:], value))
    return value, Cat(lost).any()


def shift_left_sticky(
    m: Module, name: str, value: Value, amount: Value, keep: int, *, leave: int = 0
) -> tuple[Value, Value]:
    """The top `keep` bits of `value << amount` at the same width, and whether any one lies below them.

    The lowest `leave` bits of the amount are left to a second call, and the result keeps what that needs.
    """
    below = []
    for bit in reversed(range(leave, len(amount))):
        step = 1 << bit
        shifted = named(m, f"{name}_by{step}", Mux(amount[bit], value.shift_left(step)[: len(value)], value))
        # The steps that remain cannot bring lower bits into the result.
        unreachable = max(0, len(shifted) - (keep + step - 1))
        below.append(shifted[:unreachable])
        value = shifted[unreachable:]
    return value, Cat(below).any()


def clamp(value: Value, bits: int) -> Value:
    """A signed value limited to the range of an unsigned one with this many bits."""
    return Mux(value[-1], 0, Mux(value[bits:-1].any(), (1 << bits) - 1, value[:bits]))


def word_at(index: Value, value: Value, width: int) -> Value:
    """One of the `2^len(index)` words in a value."""
    return select(index, [value[n * width : (n + 1) * width] for n in range(1 << len(index))])


def look_up(index: Value, table: Sequence[int]) -> Value:
    """As `select`, for constants of which long runs are equal."""
    if len(set(table)) == 1:
        return Const(table[0])
    low, high = table[: len(table) // 2], table[len(table) // 2 :]
    first = look_up(index[:-1], low)
    return first if low == high else Mux(index[-1], look_up(index[:-1], high), first)


def select(index: Value, choices: Sequence[Value]) -> Value:
    """`choices[index]` as a tree of multiplexers, for a power-of-two number of choices."""
    if len(choices) == 1:
        return choices[0]
    half = len(choices) // 2
    return Mux(index[-1], select(index[:-1], choices[half:]), select(index[:-1], choices[:half]))
