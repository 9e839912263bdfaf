"""The option that fixes the shapes which an ONNX file leaves open."""

import argparse
import re

from bwgmma.cli.common import Options, Parser


def add_option(parser: Parser, meaning: str = "for an input whose shape the ONNX file leaves open") -> None:
    parser.add_argument("--shape", type=_parsed, action="append", default=[], metavar="NAME=1x128", help=meaning)


def given(options: Options) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in options.shape:
        if shapes.setdefault(name, shape) != shape:
            raise ValueError(f"--shape gives {name!r} two shapes, {shapes[name]} and {shape}")
    return shapes


def _parsed(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"[0-9]+([x,][0-9]+)*", sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not an input's name and its sizes, such as input_ids=1x128")
    return name, tuple(map(int, re.split("[x,]", sizes)))
