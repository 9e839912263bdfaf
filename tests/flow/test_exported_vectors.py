"""`bwgmma vectors`: the exported testbenches pass our RTL, and fail other results and a design that overlooks a bit."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from bwgmma.tb.benches import dot_edges, products
from bwgmma.tb.toolchain import tools
from tests.support.paths import STORED

SMALL_CONVERTER = ("--lanes", 1, "--no-generator", "--formats", "e4m3", "--roundings", "nearest_even")


def exported(command, unit, *options):
    """The command that `vectors` prints."""
    return command("vectors", unit, *options, "--cases", 16, "-o", "my vectors")


def verdict(line):
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    found = re.search(r"^(PASS|FAIL): .*", done.stdout, re.MULTILINE)
    assert found and (done.returncode == 0) == (found[1] == "PASS"), done.stdout + done.stderr
    return found[0]


def edit(name, pattern, replacement):
    path = Path("my vectors", name)
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count == 1
    path.write_text(text)


@pytest.fixture
def few_directed_dots(monkeypatch):
    """Icarus takes minutes for all of them in an array."""
    monkeypatch.setattr(
        products, "directed_dots", lambda *given: tuple(each[::400] for each in dot_edges.directed_dots(*given))
    )


@pytest.mark.parametrize(
    ("unit", "options", "result"),
    [
        ("dot", ("--formats", "e2m1"), "o_d"),
        ("mma", ("--dot-units", 2, "--formats", "e2m1", "--profile", "mx", "--sparse", "--transpose"), "o_d"),
        ("softmax", ("--lanes", 1, "--max-row", 2), "o_p"),
        ("convert", SMALL_CONVERTER, "o_y"),
    ],
)
def test_the_rtl_gives_every_result_but_one_that_was_changed(command, few_directed_dots, unit, options, result):
    line = exported(command, unit, *options)
    edit(f"bwgmma_{unit}_{result}.hex", r"....\n\Z", "1234\n")
    assert verdict(line) == "FAIL: 1 wrong, 0 missing"


def test_a_converter_passes_until_its_sticky_bit_overlooks_bit_9(command):
    line = exported(command, "convert", *SMALL_CONVERTER)
    assert verdict(line).startswith("PASS")
    edit("bwgmma_convert.v", r"= \| aligned_by1\[18:0\];", "= | { aligned_by1[18:10], aligned_by1[8:0] };")
    assert re.fullmatch(r"FAIL: [1-9]\d* wrong, 0 missing", verdict(line))


def test_a_unit_that_never_answers_fails(command):
    line = exported(command, "convert", *SMALL_CONVERTER)
    edit("bwgmma_convert_bench.v", r"\.i_valid\(i_valid\)", ".i_valid(1'b0)")
    assert re.fullmatch(r"FAIL: 0 wrong, \d+ missing", verdict(line))


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["dot", "mma", "softmax", "convert"])
def test_the_default_builds_pass_all_of_their_vectors(command, unit):
    assert verdict(exported(command, unit)).startswith("PASS")


def test_stored_vectors_of_format_1_run_on_the_present_rtl(command):
    shutil.copytree(STORED / "vectors_v1", ".", dirs_exist_ok=True)
    command("verilog", "dot")
    icarus = tools.find(tools.ICARUS).path
    subprocess.run([icarus, "-o", "bench", "bwgmma_dot.v", "bwgmma_dot_bench.v"], check=True)
    assert verdict(f"'{icarus.with_name('vvp')}' bench") == "PASS: 8 cases"
