"""The modules and RAMs of generated Verilog, read from its text, so that the files of any release will do."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

MOST_WORDS_IN_FLOPS = 32  # No SRAM macro is worth its periphery below that.


@dataclass(frozen=True)
class RamShape:
    module: str
    role: str
    words: int
    width: int
    ports: int  # One for both, or one for reads and one for writes.
    write_enables: int
    count: int

    @property
    def bits(self) -> int:
        return self.words * self.width * self.count

    def __str__(self) -> str:
        ports = "one port" if self.ports == 1 else "a read port and a write port"
        enables = f", written {self.width // self.write_enables} bits at a time" * (self.write_enables > 1)
        return f"{self.role}: {self.count} of {self.words} words x {self.width} bits, {ports}{enables} ({self.module})"


class Structure:
    def __init__(self, text: str, top: str) -> None:
        self.top = top
        self.modules = {
            x[1]: x[0] for x in re.finditer(r"^module (\w+)\(.*?^endmodule\n", text, re.MULTILINE | re.DOTALL)
        }
        # For each module, its instances' names and their modules.
        self.instances: dict[str, dict[str, str]] = {
            name: {instance: kind for kind, instance in re.findall(r"^  (\w+) \\?(\S+) +\($", body, re.MULTILINE)}
            for name, body in self.modules.items()
        }
        self.counts = self.counts_below(top)

    def counts_below(self, module: str, closed: Collection[str] = ()) -> Counter[str]:
        """How often each module occurs in this one, itself included. Those that are `closed` are not looked into."""
        counts = Counter([module])
        for child in self.instances[module].values():
            counts += Counter([child]) if child in closed else self.counts_below(child, closed)
        return counts

    def header(self, module: str) -> str:
        """The module with nothing but its ports."""
        head, body = self.modules[module].split(";\n", 1)
        return f"{head};\n" + "".join(re.findall(r"^  (?:input|output) .*\n", body, re.MULTILINE)) + "endmodule\n"

    @property
    def rams(self) -> list[RamShape]:
        found = []
        for name, body in self.modules.items():
            if array := re.search(r"^  reg \[(\d+):0\] \S+ \[(\d+):0\];", body, re.MULTILINE):
                enables = re.search(r"^  input \[(\d+):0\] write_enable;", body, re.MULTILINE)
                role = name.removeprefix(f"{self.top}_").removesuffix("_ram").replace("_", " ")
                width, words, ports = int(array[1]) + 1, int(array[2]) + 1, 1 + ("write_address" in body)
                found.append(
                    RamShape(name, role, words, width, ports, int(enables[1]) + 1 if enables else 1, self.counts[name])
                )
        return found

    @property
    def deep_rams(self) -> list[RamShape]:
        return [ram for ram in self.rams if ram.words > MOST_WORDS_IN_FLOPS]

    @property
    def clock_gates(self) -> list[str]:
        return [name for name in self.modules if name.endswith("_clock_gate")]
