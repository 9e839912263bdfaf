"""The Makefile passes on each option that it lists, and refuses the others. Nothing is run: make only prints."""

import os
import re
import shlex
import subprocess

import pytest

from tests.support.paths import ROOT

INSTALLED = ("-o", ".venv/.runtime", "-o", ".venv/.installed")


def make(*words, **settings):
    command = ["make", "-C", ROOT, "--no-print-directory", *INSTALLED, *words]
    return subprocess.run(command, env={"PATH": os.defpath} | settings, capture_output=True, text=True, timeout=60)


@pytest.fixture(scope="module")
def options():
    """Of each target, as the help lists them."""
    entries = re.findall(r"^make (\S+) .*\n(?: +(.*)\n)?", make("help").stdout, re.MULTILINE)
    return {target: listed.replace("=", "").split() for target, listed in entries}


def test_the_help_and_the_manual_list_every_target(options):
    rules = set(re.findall(r"^([a-z-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert options.keys() == rules - {"build"}
    manual = (ROOT / "docs" / "reference" / "testing.md").read_text()
    assert [name for name in options if f"`make {name}`" not in manual] == []
    assert [name for names in options.values() for name in names if f"`{name}=" not in manual] == []


def test_each_option_reaches_the_command_or_is_refused(options):
    every = {name for names in options.values() for name in names} | {"SEDE"}
    for target, taken in options.items():
        plain = make("-n", target).stdout
        for name in every:
            done = make("-n", target, f"{name}=7")
            if name not in taken:
                assert done.returncode and f"does not take {name}=" in done.stderr, (target, name)
            elif name != "LIBERTY":  # The benchmarks read it from the environment.
                assert not done.returncode and done.stdout != plain, (target, name)


def test_an_option_in_the_environment_gets_a_warning_if_it_has_no_effect():
    done = make("-n", "lint", SEED="3")
    assert not done.returncode and "does not take SEED=" in done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["sim-all"], "--all"),
        (["sim-all", "ONLY=dot,mma tile"], "--bench dot --bench mma --bench tile"),
        (["sim-all", "ONLY=dot", "SEEDS=9", "WAVES=0"], "--bench dot --seeds 9 --junit build/junit.xml"),
    ],
)
def test_the_options_of_the_testbenches(words, expected):
    assert shlex.split(make("-n", *words).stdout.splitlines()[-1]) == [".venv/bin/bwgmma", "sim", *expected.split()]
