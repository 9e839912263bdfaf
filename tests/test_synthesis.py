"""Area and depth stay within their limits."""

from pathlib import Path

LIBERTY = Path(__file__).with_name("tiny.lib")


def test_the_dot_unit_beats_its_peers(command):
    report = command.json("synth", "dot")
    assert 100_000 < report["transistors"] <= 174_000
    assert 10 < report["depth"] <= 76
    assert report["flops"] > 0 and report["ram_bits"] == 0


def test_softmax_costs_half_of_its_peer_without_its_rams(command):
    report = command.json("synth", "softmax")
    assert report["transistors"] / 4 <= 107_000
    assert report["ram_bits"] > 1024 * 32 > report["flops"]


def test_a_liberty_file_gives_area_and_delay(command):
    report = command.json("synth", "convert", "--lanes", 1, "--no-generator", "--liberty", LIBERTY)
    # The library has the same three gates, with areas equal to their transistors.
    assert 0.7 < report["area"] / report["transistors"] < 1.5
    assert 0.005 < report["delay_ns"] / report["depth"] < 0.1
