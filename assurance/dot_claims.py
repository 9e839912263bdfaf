"""The E4M3 exact dot unit, in three pieces that meet at named wires.

Each such wire is cut: `NAME` is what drives it, and `NAME_in` the arbitrary value that its readers see. With n
negative rows, the products piece gives `sum of products = sum of rows + n (1 - 2^36)`. The tree piece shows that
each adder keeps the sum of its inputs, and so that `upper` is that plus C's upper part. The rest is the third.
"""

import dataclasses
import functools
import itertools
import json
from pathlib import Path

from assurance.prover import Claim, monitor
from bwgmma.rtl.dot.unit import Dot
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.verilog import export

WIDTH, COUNT_BITS, LOWER_BITS = 68, 6, 26
VALID = {"i_valid": "1'b1"}
LARGEST_SUM = 32 * 448**2 * 2**18


def _adders(
    name: str, rows: list[str], down_to: int, equations: list[tuple[list[str], list[str], int]], width: int
) -> list[str]:
    """Our guess at which rows meet where. Every row is used exactly once, and a wrong guess only fails the proof."""
    for level in itertools.count():
        if len(rows) <= down_to:
            break
        count = min(len(rows) // 3, len(rows) - down_to)
        carries, sums = ([f"{name}_l{level}_{kind}{n}" for n in range(count)] for kind in ("carry", "sum"))
        equations += [(rows[3 * n : 3 * n + 3], [carries[n], sums[n]], width) for n in range(count)]
        rows = rows[3 * count :] + [f"{wire}_in" for wire in carries + sums]
    return rows


def _equations() -> list[tuple[list[str], list[str], int]]:
    """(terms, terms with the same sum, the bits in which it is the same)"""
    equations: list[tuple[list[str], list[str], int]] = []
    ones = _adders("negative0_count", [f"negative[{k}]" for k in range(32)], 2, equations, COUNT_BITS)
    equations.append((ones, ["negatives_s2"], COUNT_BITS))
    rows = _adders(
        "late", _adders("early", [f"p{k}_placed_in" for k in range(32)], 7, equations, WIDTH), 2, equations, WIDTH
    )
    rows += ["(negatives_s2_in - (negatives_s2_in << 36))", f"(c_window >> {LOWER_BITS})"]
    equations.append((_adders("with_c", rows[::-1], 2, equations, WIDTH), ["upper_s4"], WIDTH))
    return equations


CUT = [*(f"p{k}_placed" for k in range(32)), *(wire for _, outputs, _ in _equations() for wire in outputs), "nan_s0"]
WATCHED = {name: name for name in (*CUT, "negative", "c_window")} | {f"{name}_in": name for name in CUT}
FREE_BITS = 8192


def _cut(folder: Path) -> None:
    netlist = json.loads((folder / "design.json").read_text())
    [module] = netlist["modules"].values()
    bits = {name: module["netnames"][f"core.{name}"]["bits"] for name in WATCHED.values()}
    free = list(range(1 << 24, (1 << 24) + FREE_BITS))
    driven = dict.fromkeys(bit for name in CUT for bit in bits[name] if isinstance(bit, int))
    seen = dict(zip(driven, free[: len(driven)], strict=True))
    for cell in module["cells"].values():
        for port, direction in cell["port_directions"].items():
            if direction == "input":
                cell["connections"][port] = [seen.get(bit, bit) for bit in cell["connections"][port]]
    module["netnames"] = {}
    module["ports"]["free"] = {"direction": "input", "bits": free}
    for port, name in WATCHED.items():
        wire = [seen.get(bit, bit) for bit in bits[name]] if port != name else bits[name]
        module["ports"][port] = {"direction": "output", "bits": wire + ["0"] * (128 - len(wire))}
    (folder / "design.json").write_text(json.dumps(netlist))


@functools.cache
def _design() -> Design:
    design = export(Dot(), "bwgmma_dot", keep_names=True)
    return dataclasses.replace(
        design, inputs=design.inputs | {"free": FREE_BITS}, outputs=design.outputs | dict.fromkeys(WATCHED, 128)
    )


def _products(design: Design) -> str:
    lanes = "".join(
        f"product_is_placed p{k}(i_a[{8 * k} +: 8], i_b[{8 * k} +: 8], i_c[31],"
        f" negative[{k}], p{k}_placed[35:0], ok[{k}]);\n"
        for k in range(32)
    )
    nan = " || ".join(f"&{side}[{8 * k} +: 7]" for side in ("i_a", "i_b") for k in range(32))
    return monitor(
        design,
        f"wire [31:0] ok;\n{lanes}assign bad = !(&ok) || nan_s0 != (i_c[30:0] > 31'h7F800000 || {nan});",
        tied=VALID,
    )


def _tree(design: Design) -> str:
    checks = [f"wire [{len(_equations()) - 1}:0] ok;", "assign bad = !(&ok);"]
    for n, (left, right, width) in enumerate(_equations()):
        if len(left) == 3:
            terms = ", ".join(f"128'd0 | {term}" for term in (*left, *right))
            checks.append(f"keeps_the_sum #({width}) adder{n}({terms}, ok[{n}]);")
        else:
            checks.append(f"wire [{width - 1}:0] sum{n} = {' + '.join(left)};\nassign ok[{n}] = {right[0]} == sum{n};")
    return monitor(design, "\n".join(checks), tied=VALID)


def _rounding(design: Design) -> str:
    body = f"""
      wire [31:0] d;
      wire signed [{WIDTH - 1}:0] extended = products;
      wire [{WIDTH - 1}:0] upper = extended + (c_window >> {LOWER_BITS});
      wire signs_agree = negatives_s2_in == 0;
      wire possible = upper_s4_in == upper && products <= 43'sd{LARGEST_SUM}
          && products >= (signs_agree ? 43'sd0 : -43'sd{LARGEST_SUM});
      adds_and_rounds spec(i_c, products, nan_s0_in[0], signs_agree, d);
      assign bad = possible && o_d != d;
    """
    return monitor(design, body, inputs="input signed [42:0] products", tied=VALID)


CLAIMS = {
    "dot-products": Claim(
        _design, _products, (r"p31_exp_s1 <= (.*);", r"p31_exp_s1 <= \1 | (&\1[3:0]) << 4;"), True, _cut
    ),
    "dot-tree": Claim(_design, _tree, (r"total_passes9_s3 <= .*;", "total_passes9_s3 <= 0;"), True, _cut, quick=False),
    "dot-rounding": Claim(
        _design, _rounding, (r"signs_agree_s4 <= .*;", "signs_agree_s4 <= 1;"), True, _cut, quick=False
    ),
}
