"""The guides' commands print what the guides show."""

import re
import subprocess

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize("page", ["guides/hardware.md", "guides/verification.md"])
def test_a_guides_commands_print_what_it_shows(page, tmp_path, users_environment):
    """Three dots stand for anything."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = "".join(re.findall(r"```console\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks, re.MULTILINE)
    assert len(steps) > 5
    for line, shown in steps:
        done = subprocess.run(
            line, shell=True, cwd=tmp_path, env=users_environment, capture_output=True, text=True, timeout=1200
        )
        pattern = ".*".join(map(re.escape, shown.strip().split("...")))
        assert re.fullmatch(pattern, done.stdout.strip(), re.DOTALL), (line, done.stdout, done.stderr)
        assert done.returncode == ("error" in shown or "failing" in shown), (line, done.stderr)
