"""Running testbenches."""

from bwgmma.cli.benches import BENCHES
from bwgmma.tb.benches.bench import Bench


def assert_passed(run):
    assert run.passed, "\n".join(run.failures)


def regression(command, monkeypatch, bench, *options):
    monkeypatch.setitem(BENCHES, "convert", Bench("convert", bench))
    assert command.status("sim", "--bench", "convert", "--sim", "icarus", *options) == 1, command.err
    return command.out
