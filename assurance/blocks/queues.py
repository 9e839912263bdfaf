"""All of the tile's short queues side by side, each filled and emptied at random."""

import random
import re
from collections import deque
from collections.abc import Iterator

from assurance.blocks.replay import Cycle
from assurance.faults import modules_of, part
from bwgmma.rtl.export.design import Design

TOP = "queues"
CYCLES = 1500


def design(tile: Design) -> Design:
    """A queue's ports have its module's name before them. All of its fields are joined into `i` and `o`."""
    queues = [part(tile, name) for name in modules_of(tile.text) if name.endswith("_buffer")]
    inputs, outputs, instances = {}, {}, []
    for queue in queues:
        name, width = queue.top, 0
        pins = [f".{pin}({name}_{pin})" for pin in ("i_valid", "i_ready", "o_valid", "o_ready")]
        for port, bits in queue.inputs.items():
            if port not in ("i_valid", "o_ready"):
                pins += [f".{side}{port[1:]}({name}_{side}[{width} +: {bits}])" for side in "io"]
                width += bits
        inputs |= {f"{name}_i_valid": 1, f"{name}_o_ready": 1, f"{name}_i": width}
        outputs |= {f"{name}_i_ready": 1, f"{name}_o_valid": 1, f"{name}_o": width}
        instances.append(f"{name} of_{name}(.clk(clk), .rst(rst), {', '.join(pins)});\n")
    flows = (("input", {"clk": 1, "rst": 1, **inputs}), ("output", outputs))
    ports = ", ".join(f"{flow} [{bits - 1}:0] {name}" for flow, each in flows for name, bits in each.items())
    text = "".join([*(queue.text for queue in queues), f"module {TOP}({ports});\n", *instances, "endmodule\n"])
    return Design(TOP, text, inputs, outputs, [], 0)


def cycles(queues: Design) -> Iterator[Cycle]:
    rng = random.Random(1)
    modules = {name: text for name, text in modules_of(queues.text).items() if name != TOP}
    places = {name: 1 + len(re.findall(r"^  reg .*spare\d+;", text, re.MULTILINE)) for name, text in modules.items()}
    held: dict[str, deque[int]] = {name: deque() for name in places}
    shown: dict[str, int] = {}
    yield Cycle({"rst": 1})
    for now in range(CYCLES):
        cycle, chance = Cycle(), (0.8, 0.5, 0.2, 0.5)[now // 40 % 4]
        for name, words in held.items():
            offers, takes, word = (
                rng.random() < chance,
                rng.random() > chance,
                rng.getrandbits(queues.inputs[f"{name}_i"]),
            )
            has_room = len(words) < places[name]
            cycle.given |= {f"{name}_i_valid": offers, f"{name}_o_ready": takes, f"{name}_i": word}
            cycle.wanted |= {f"{name}_i_ready": has_room, f"{name}_o_valid": bool(words)}
            if words:
                shown[f"{name}_o"] = words.popleft() if takes else words[0]
            if offers and has_room:
                words.append(word)
        cycle.wanted |= shown  # An empty queue holds its output still, which spares the logic behind it.
        yield cycle
