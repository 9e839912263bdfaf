"""`python export.py` writes resnet18.onnx: a ResNet-18 in PyTorch, with the published weights timm/resnet18.a1_in1k."""

from pathlib import Path
from typing import Any

import torch  # pyright: ignore[reportMissingImports]
from huggingface_hub import hf_hub_download  # pyright: ignore[reportMissingImports]
from safetensors.torch import load_file
from torch import nn  # pyright: ignore[reportMissingImports]

NAME = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: Any) -> Any:
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Its parts have the names of the checkpoint's weights."""

    def __init__(self, width: int = 64, classes: int = 1000) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.layer1 = nn.Sequential(Block(width, width, 1), Block(width, width, 1))
        self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(size // 2, size, 2), Block(size, size, 1)) for size in (2 * width, 4 * width, 8 * width)
        )
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x: Any) -> Any:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def pretrained() -> ResNet18:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download(NAME, "model.safetensors")))
    return model


def export(model: Any, path: Path, size: int = 224) -> None:
    example = torch.zeros(1, 3, size, size)
    torch.onnx.export(model.eval(), (example,), path, input_names=["photo"], output_names=["logits"], verbose=False)


if __name__ == "__main__":
    export(pretrained(), Path("resnet18.onnx"))
