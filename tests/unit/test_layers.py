"""The model and the RTL stay two independent accounts of one rule."""

import ast
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

DESCRIPTIONS = {"config", "formats", "modes", "softmax_constants", "threefry_constants", "profiles", "builds"}
DESCRIPTIONS |= {f"tile.{name}" for name in ("config", "constants", "effects", "formulas", "isa", "jobs", "registers")}
DESCRIPTIONS |= {"vector_constants", "tile.vector_formulas", "tile.vector_modes"}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("model", ["numpy", "ml_dtypes", "bwgmma.model"]),
        ("rtl", ["amaranth", "bwgmma.rtl", *(f"bwgmma.model.{name}" for name in DESCRIPTIONS)]),
    ],
)
def test_a_layer_imports_only_what_it_may(folder, allowed):
    outside = {name for name in imports(folder) if name.split(".")[0] not in sys.stdlib_module_names}
    assert outside
    assert {name for name in outside if not any(f"{name}.".startswith(f"{ok}.") for ok in allowed)} == set()


def test_the_benches_do_not_import_the_api():
    ours = {name.split(".")[1] for name in imports("tb") if name.startswith("bwgmma.")}
    assert ours == {"model", "rtl", "tb"}


def test_the_player_loads_without_the_package():
    check = "import sys, sim.player; sys.exit(any(name.startswith('bwgmma') for name in sys.modules))"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT / "tb", check=True, timeout=60)


def test_the_model_backend_loads_no_hardware_tools():
    script = (
        "import sys, bwgmma, bwgmma.cli; a = bwgmma.convert([[1.0]]); bwgmma.softmax(bwgmma.gemm(a, a));"
        "print([name for name in ('amaranth', 'cocotb', 'torch') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
