"""The guides' commands print what the guides show."""

import pytest

from tests.support.guides import follow, steps_of
from tests.support.paths import ROOT


@pytest.mark.parametrize("page", ["guides/hardware.md", "guides/verification.md"])
def test_a_guides_commands_print_what_it_shows(page, tmp_path, users_environment):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    follow(steps_of(page), tmp_path, users_environment)
