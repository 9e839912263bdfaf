"""Codes to the converter's transfers, and back."""

import numpy as np

from bwgmma.model.config import ConvertConfig
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import SCALE_BIAS, SCALE_BLOCK
from bwgmma.model.matrices import pad, unpack
from bwgmma.rtl.export.design import Design
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.job import Job
from bwgmma.tb.sim.simulation import Simulation


def converter_ports(design: Design, x: np.ndarray, **fields: np.ndarray | int) -> dict[str, np.ndarray]:
    """`fields` are the other input ports without their prefix, as one value or one a transfer; the rest are 0."""
    values = {"i_x": x}
    for name, bits in design.inputs.items():
        if name not in ("i_x", "i_valid", "o_ready"):
            given = np.atleast_1d(fields.pop(name.removeprefix("i_"), 0))
            if name in ("i_random", "i_dest", "i_scale"):
                lane = np.uint8 if name == "i_scale" else np.uint32
                values[name] = np.broadcast_to(given.astype(lane), x.shape if given.ndim > 1 else x[:1].shape)
            else:
                values[name] = given.astype(f"u{-(-bits // 8)}")
    if fields:
        raise ValueError(f"this converter has no port for {', '.join(fields)}")
    return values


def run_convert_words(simulation: Simulation, x: np.ndarray, **fields: np.ndarray | int) -> dict[str, np.ndarray]:
    """The instruction form: words x [transfers, lanes] to words `y`, `error` flags and, if built, `scale`."""
    outputs = simulation.run(Job({"i": len(x), "o": len(x)}, converter_ports(simulation.design, x, **fields)))
    return {name[2:]: each.view("<u4") if name == "o_y" else each[:, 0] for name, each in outputs.items()}


def run_convert(
    simulation: Simulation,
    codes: np.ndarray,
    how: Conversion,
    random: np.ndarray | None = None,
    scales: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """As `model.convert.convert_codes`. With a seed, the unit's own generator gives the random bits."""
    config = simulation.config
    assert isinstance(config, ConvertConfig)
    lanes = config.lanes
    skipped = 0 if how.seed is None else how.offset % lanes  # The generator starts at a multiple of the lanes.

    def in_lanes(values: np.ndarray) -> np.ndarray:
        return pad(np.pad(values, (skipped, 0)), lanes).reshape(-1, lanes)

    x = in_lanes(codes).astype(np.uint32)
    fields: dict[str, np.ndarray | int] = {
        "format": how.fmt.port_code,
        "rounding": how.rounding,
        "saturate": how.saturate,
    }
    if len(config.sources) > 1:
        fields["source"] = how.source.port_code
    if config.scales or how.blocks or scales is not None:
        fields |= {"scale": SCALE_BIAS if scales is None else in_lanes(scales), "mx": how.blocks}
    if config.packing:
        fields["packed"] = 1
    if how.seed is not None:
        index = np.arange(len(x), dtype=np.uint64) * np.uint64(lanes) + np.uint64(how.offset - skipped)
        fields |= {"seeded": 1, "seed": how.seed, "index": index}
    elif random is not None:
        fields["random"] = in_lanes(random)
    outputs = run_convert_words(simulation, x, **fields)
    if outputs["error"].any():
        raise SimulationError(f"this build of the converter refused {how.fmt.name} in that mode")
    words = unpack(outputs["y"].view(np.uint8), how.fmt.storage_bits)[:, :lanes] if config.packing else outputs["y"]
    result = words.reshape(-1)[skipped : skipped + len(codes)].astype(how.fmt.code_dtype)
    return result, outputs["scale"][:: SCALE_BLOCK // lanes] if how.blocks else None
