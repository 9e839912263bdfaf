"""The guide from PyTorch to firmware, on a tiny ResNet and on the published one."""

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from examples.classify import export, photo
from tests.support.guides import follow, steps_of
from tests.support.onnx_files import relative_error
from tests.support.paths import ROOT

PAGE, EXAMPLE = "guides/network.md", ROOT / "examples" / "classify"


@pytest.fixture
def folder(tmp_path):
    for source in (*EXAMPLE.glob("*.py"), *EXAMPLE.glob("*.c")):
        shutil.copy(source, tmp_path)
    return tmp_path


def test_a_tiny_resnet_gets_to_firmware_with_the_bits_of_infer(folder, users_environment):
    torch.manual_seed(0)
    model, pixels = export.ResNet18(width=4), photo.pixels(Image.open(photo.SAMPLE), 32)
    export.export(model, folder / "resnet18.onnx", 32)
    np.save(folder / "photo.npy", pixels)
    pixels.tofile(folder / "photo.bin")
    steps = [(line, "...") for line, _ in steps_of(PAGE) if not line.startswith("python ")]
    *_, last = follow(steps, folder, users_environment)

    logits = np.load(folder / "out.npz")["logits"]
    assert relative_error(logits, model(torch.from_numpy(pixels)).detach().numpy()) < 0.05
    assert np.load(folder / "logits.npy").tobytes() == logits.tobytes()
    assert f"best:\n     0  {logits.argmax():08x}\n" in last


@pytest.mark.slow
def test_the_published_resnet_prints_what_the_guide_shows(folder, users_environment):
    follow(steps_of(PAGE), folder, users_environment)
    assert np.load(folder / "logits.npy").tobytes() == np.load(folder / "out.npz")["logits"].tobytes()


def test_the_guide_quotes_the_firmware_and_the_readme_the_guide():
    [code] = re.findall(r"```c\n(.*?)```", (ROOT / "docs" / PAGE).read_text(), re.DOTALL)
    assert code in (EXAMPLE / "classify.c").read_text()
    lines = re.findall(r"^(bwgmma \w+ (?:resnet18|classify)\..*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(lines) == 3
    assert all(any(step.startswith(line) for step, _ in steps_of(PAGE)) for line in lines)
