"""What the commands share: options, reading their inputs and printing their results."""

import argparse
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from bwgmma import arguments, files
from bwgmma.backend import Backend, Model
from bwgmma.files.trace import write_trace
from bwgmma.model.builds import PRESETS
from bwgmma.model.formats import FLOAT_FORMATS, FORMATS, FP64, SCALE_DTYPE, Format, format_of
from bwgmma.model.tile.registers import ARRAY_IDLE
from bwgmma.simulator import BACKENDS, Simulator
from bwgmma.tb.process import notice as note

Options = argparse.Namespace
FILE_HELP = ".npy, .csv, or .npz or .safetensors as FILE:NAME"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bwgmma: error: {message} (see `{self.prog} --help`)\n")


def add_command(commands: Any, name: str, run: Callable[[Options], int | None]) -> Parser:
    """A command whose help is its function's docstring."""
    summary = (run.__doc__ or "").partition("\n")[0]
    parser = commands.add_parser(name, help=summary, description=run.__doc__, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def add_data_options(parser: Parser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=FILE_HELP)
    parser.add_argument("--backend", choices=BACKENDS, default=Model.name, help="default: %(default)s")
    add_json(parser)


def add_source_format(parser: Parser) -> None:
    parser.add_argument(
        "--from", dest="source", choices=names(FLOAT_FORMATS), metavar="FORMAT", help="the format of a file of codes"
    )


def names(formats: Iterable[Format]) -> list[str]:
    return [fmt.name for fmt in formats]


def add_tile_options(parser: Parser) -> None:
    parser.add_argument("--profile", default="exact", help="a rule's or a GPU's name, or custom:... (default: exact)")
    parser.add_argument("--preset", choices=PRESETS, help="the simulated tile (default: just the formats needed)")
    parser.add_argument("--dot-units", type=int, metavar="N", help="the size of its array")
    add_trace(parser)


def add_trace(parser: Parser) -> None:
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the engines' activity, for Perfetto")


def check_trace(options: Options) -> bool:
    if options.trace and options.backend == Model.name:
        raise ValueError("--trace needs an RTL backend: the model counts no cycles")
    if options.trace and not options.trace.parent.is_dir():
        raise ValueError(f"cannot write {options.trace}: the folder {options.trace.parent} does not exist")
    return bool(options.trace)


def backend_for(options: Options) -> Backend:
    on_tile = (
        {"tile": options.preset, "dot_units": options.dot_units, "trace": check_trace(options)}
        if "preset" in options
        else {}
    )
    return Model() if options.backend == Model.name else Simulator(options.backend, **on_tile)


def work_done(options: Options, backend: Backend, macs: int) -> dict[str, object]:
    """The facts of a run on the tile. This also writes its trace."""
    if not isinstance(backend, Simulator):
        return {"macs": macs}
    if options.trace:
        write_trace(options.trace, backend.activity, backend.cycles)
    peak = backend.macs_per_cycle
    idle = {name: backend.counters[name] for name in ARRAY_IDLE if backend.counters[name]}
    return {"macs": macs, "macs_per_cycle": peak, "use_of_peak": macs / (backend.cycles * peak), **idle}


def holds_codes(values: np.ndarray) -> bool:
    return values.dtype.kind == "u" or values.dtype.type is np.void


def read(location: str) -> np.ndarray:
    values = files.read(location, note)
    if not values.size:
        raise ValueError(f"{location} holds no values: its shape is {values.shape}")
    return arguments.array(location, values)


def as_floats(location: str, values: np.ndarray, codes: str | None, option: str) -> np.ndarray:
    """A file's array as floats. `codes`, set by `option`, is the format of a file that states none."""
    if holds_codes(values):
        if codes is None:
            raise ValueError(f"{location} holds codes and does not say of which format; name it with {option}")
        fmt = FORMATS[codes]
        if values.itemsize != fmt.dtype.itemsize:
            raise ValueError(f"{location} holds {8 * values.itemsize}-bit codes, which are not {fmt.name}")
        values = values.view(fmt.dtype)
    return arguments.floats(location, values)[0]


def read_floats(location: str, source: str | None) -> np.ndarray:
    values = as_floats(location, read(location), source, "--from")
    if source is not None and values.dtype != FORMATS[source].dtype:
        raise ValueError(f"{location} holds {format_name(values)} numbers, not {source} codes; leave out --from")
    return values


def read_scales(location: str) -> np.ndarray:
    """Bytes are E8M0 codes. Numbers must be powers of two, unless the file says that they are E4M3."""
    stored = read(location)
    if stored.itemsize == 1:
        return stored.view(SCALE_DTYPE) if holds_codes(stored) else stored
    with np.errstate(all="ignore"):
        scales = stored.astype(np.float32).astype(SCALE_DTYPE)
    if not np.array_equal(scales.astype(np.float64), stored, equal_nan=True):
        raise ValueError(f"{location} must hold E8M0 codes as bytes, or powers of two from 2^-127 to 2^127")
    return scales


def without_float64(location: str, values: np.ndarray) -> np.ndarray:
    """The hardware reads FP32 at most."""
    if values.dtype != FP64.dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(np.float32)
    if (np.isinf(rounded) != np.isinf(values)).any():
        raise ValueError(f"{location} holds values beyond the range of float32")
    if not np.array_equal(rounded, values, equal_nan=True):
        note(f"{location}: rounded from float64 to float32")
    return rounded


def format_name(values: np.ndarray) -> str:
    fmt = format_of(values.dtype)
    return fmt.name if fmt else values.dtype.name


def deliver(options: Options, result: np.ndarray, name: str, backend: Backend, **facts: object) -> None:
    files.write(options.output, result, name)
    head = {"output": options.output, "shape": list(result.shape), "format": format_name(result)}
    cycles = {"cycles": backend.cycles} if isinstance(backend, Simulator) else {}
    report(options, head | {"backend": backend.name} | cycles | facts)


def report(options: Options, facts: dict[str, Any]) -> None:
    if options.json:
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in facts.items()}
        print(json.dumps(finite))
        return
    width = max(map(len, facts))
    for key, value in facts.items():
        print(f"{key.replace('_', ' '):{width}}  {_shown(value)}")


def _shown(value: object) -> str:
    match value:
        case bool() | None:
            return str(value).lower()
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.6g}"
        case list():
            return " x ".join(map(str, value)) or "scalar"
        case _:
            return str(value)
