import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from bwgmma.cli import main
from bwgmma.tb.toolchain import icarus

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture
def silicon():
    """The folder of results recorded on real GPUs; docs/reference/testing.md says where they come from."""
    if not os.environ.get("BWGMMA_SILICON"):
        pytest.skip("BWGMMA_SILICON does not name a folder of recorded GPU results")
    return Path(os.environ["BWGMMA_SILICON"])


@pytest.fixture(scope="session")
def ihp(tmp_path_factory):
    """The liberty files of IHP's SG13G2, which may be in archives; docs/reference/testing.md has their source."""
    if not os.environ.get("BWGMMA_IHP"):
        pytest.skip("BWGMMA_IHP does not name a folder with IHP's liberty files")
    folders = Path(os.environ["BWGMMA_IHP"]), tmp_path_factory.mktemp("ihp")
    for archive in folders[0].glob("*.tar.gz"):
        shutil.unpack_archive(archive, folders[1], filter="data")
    return sorted(path for folder in folders for path in folder.rglob("*.lib"))


@pytest.fixture
def users_environment():
    """With bwgmma and Icarus on PATH, as the guides set it up. cocotb's runner would notice pytest."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return kept | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:{icarus.runner().parent}"}


class Command:
    def __init__(self, capsys):
        self._capsys = capsys

    def status(self, *words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        self.out, self.err = self._capsys.readouterr()
        return status

    def __call__(self, *words):
        assert self.status(*words) == 0, self.err
        return self.out

    def json(self, *words):
        return json.loads(self(*words, "--json"))

    def refuses(self, *words, because):
        before = sorted(Path().iterdir())
        assert self.status(*words) not in (0, None)
        errors = [line for line in self.err.splitlines() if "error" in line]
        assert len(errors) == 1 and because in errors[0], self.err
        assert sorted(Path().iterdir()) == before


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `bwgmma` in an empty folder whose name has a space."""
    (tmp_path / "my data").mkdir()
    monkeypatch.chdir(tmp_path / "my data")
    return Command(capsys)


@pytest.fixture
def matrices(command, rng):
    """A and B, which lie in the command's folder as a.npy and b.csv."""
    a, b = rng.normal(size=(20, 70)).astype(np.float32), rng.normal(size=(70, 9)) * 1e4
    np.save("a.npy", a)
    np.savetxt("b.csv", b, delimiter=",")
    return a, b
