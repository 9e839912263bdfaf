"""Following a guide's commands."""

import re
import subprocess

from tests.support.paths import ROOT


def steps_of(page):
    """Each command, with the output that the page shows."""
    blocks = "".join(re.findall(r"```console\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks, re.MULTILINE)
    assert len(steps) > 5
    return steps


def follow(steps, folder, environment):
    """Returns what each command printed. In what it should print, three dots stand for anything."""
    printed = []
    for line, shown in steps:
        done = subprocess.run(
            line, shell=True, cwd=folder, env=environment, capture_output=True, text=True, timeout=1200
        )
        pattern = ".*".join(map(re.escape, shown.strip().split("...")))
        assert re.fullmatch(pattern, done.stdout.strip(), re.DOTALL), (line, done.stdout, done.stderr)
        assert done.returncode == ("error:" in shown or "failing" in shown), (line, done.stderr)
        printed.append(done.stdout)
    return printed
