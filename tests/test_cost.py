"""Area, timing and energy from liberty files."""

import json
import shutil
from pathlib import Path

import pytest

from bwgmma.model.config import ConvertConfig
from bwgmma.rtl.export.structure import RamShape
from bwgmma.tb.cost import energy
from bwgmma.tb.cost.liberty import Library, truth_table
from bwgmma.tb.cost.netlist import read_blif
from bwgmma.tb.cost.switching import Circuit
from bwgmma.tb.cost.technology import Technology
from bwgmma.tb.errors import SimulationError

TINY = Path(__file__).with_name("tiny.lib")
POWER = 'internal_power() {{ rise_power(scalar) {{ values("{}"); }} fall_power(scalar) {{ values("{}"); }} }}'


@pytest.fixture
def powered(tmp_path):
    """At 2 V, a pin's charge is 2 fJ an edge. Each gate's output takes 20 more on average, and a flop's clock 50."""
    text = TINY.read_text().replace("time_unit", "nom_voltage : 2; time_unit")
    text = text.replace("      function :", f"{POWER.format(0.03, 0.01)} function :")
    (path := tmp_path / "powered.lib").write_text(
        text.replace("clock : true;", f"clock : true; {POWER.format(0.06, 0.04)}")
    )
    return path


@pytest.mark.parametrize(
    ("function", "meaning"),
    [
        ("!(A&B)", lambda a, b, c: not (a and b)),
        ("A B + C'", lambda a, b, c: (a and b) or not c),
        ("!((A*B)|C)", lambda a, b, c: not ((a and b) or c)),
        ("A^B*C", lambda a, b, c: (a != b) and c),
        ("(A+B)'C+0", lambda a, b, c: not (a or b) and c),
    ],
)
def test_liberty_functions(function, meaning):
    assert truth_table(function, "ABC") == sum(bool(meaning(n & 1, n >> 1 & 1, n >> 2)) << n for n in range(8))


def test_the_energy_of_a_flop_that_toggles_is_as_worked_out_by_hand(powered):
    gates = ".inputs clk\n.outputs q\n.subckt DFF CLK=clk D=d Q=q\n.subckt INV A=q Y=d\n"
    circuit, seen = Circuit(read_blif(gates, lambda _: False), Library(powered), {}, {}), []
    for _ in range(5):
        circuit.settle()
        seen.append((int(circuit[circuit.port("q")][0]), dict(circuit.joules)))
        circuit.tick()
    assert [q for q, _ in seen] == [0, 1, 0, 1, 0]
    spent = {name: (joules - seen[3][1][name]) * 1e15 for name, joules in seen[4][1].items()}
    assert spent == pytest.approx({"logic": 2 + 2 + 20, "clock": 2 * (2 + 50), "rams": 0})


def test_a_netlist_that_differs_from_the_model_gives_no_energy(powered, monkeypatch):
    config, technology = ConvertConfig(1, generator=False), Technology([powered])
    assert energy.unit_energy(config, technology).logic > 0
    port = Circuit.port
    monkeypatch.setattr(Circuit, "port", lambda self, name: port(self, name)[:: -1 if name == "i_x" else 1])
    with pytest.raises(SimulationError, match="differs from the model"):
        energy.unit_energy(config, technology)


def test_macros_are_read_and_fitted(ihp):
    technology = Technology(ihp)
    banks = [RamShape("", "", words, 128, ports, 16, 1) for words, ports in ((64, 2), (256, 2), (1024, 1), (1100, 1))]
    # From the macros' own `area`.
    assert [round(technology.fit(ram).area) for ram in banks] == pytest.approx(
        [4 * 52_621, 4 * 96_267, 2 * 263_946, 6 * 150_102], abs=4
    )


def test_the_dot_units_figures_agree_with_a_separate_measurement(command, ihp):
    """That one took its toggles from Icarus, on normal data: 3.40 pJ a MAC, of which 1.11 are the clock's."""
    report = command.json("synth", "dot", "--energy", "--liberty", *ihp)
    assert report["area"] == pytest.approx(222_494, rel=0.05) and report["flops"] == 1280
    assert report["pj_per_mac"] == pytest.approx(3.40, rel=0.1)
    assert report["pj_per_mac_by_part"]["clock"] == pytest.approx(1.11, rel=0.1)
    assert report["pj_per_idle_cycle"] < 1.1 * 32 * report["pj_per_mac_by_part"]["clock"]
    assert report["period_ns"] == pytest.approx(3.42, rel=0.1) if shutil.which("sta") else "period_ns" not in report


@pytest.mark.slow
def test_the_whole_tile(command, ihp):
    report = command.json("synth", "tile", "--clock-gates", "--energy", "--liberty", *ihp)
    assert report["area"] <= 0.85 * 23_185_611 and report["rams"] <= 20 and report["depth"] <= 48
    assert report["area"] == pytest.approx(sum(report["area_by_block"].values()), abs=20)
    assert 0 < report["pj_per_idle_cycle"] <= report["pj_per_busy_cycle"] / 10


def test_bad_requests_are_refused_before_any_synthesis(command):
    Path("half.lib").write_text(TINY.read_text()[:900])
    Path("model.json").write_text(json.dumps({"macs": 5}))
    Path("old.json").write_text(json.dumps({"counters": {"cycles": 5}}))
    shutil.copy(TINY, "again.lib")
    command.refuses("synth", "dot", "--energy", because="needs --liberty")
    command.refuses("synth", "dot", "--liberty", "none.lib", because="does not exist")
    command.refuses("synth", "dot", "--liberty", "half.lib", because="damaged")
    command.refuses("synth", "dot", "--liberty", TINY, "again.lib", because="one liberty file may hold standard cells")
    command.refuses("synth", "dot", "--liberty", TINY, "--energy", because="internal_power")
    for name, because in (("half.lib", "not JSON"), ("model.json", "has no `counters`"), ("old.json", "lacks a count")):
        command.refuses("synth", "tile", "--liberty", TINY, "--energy", "--counters", name, because=because)
