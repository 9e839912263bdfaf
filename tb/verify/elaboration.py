"""What the chosen simulator makes of a user's sources: the top module's ports, and one preprocessed text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.verify.sources import NAME, Sources


@dataclass(frozen=True)
class Port:
    is_input: bool
    bits: int


class Elaboration:
    """`folder` is for scratch files."""

    def __init__(self, sources: Sources, simulator: str, folder: Path) -> None:
        sources.check()
        self._simulator, self._tool, self._folder = simulator, tools.find(tools.TOOLS[simulator]), folder
        self._files = list(dict.fromkeys(path.resolve() for path in sources.files))
        searched = (*sources.include_folders, *(path.parent for path in self._files), Path())
        self._searched = list(dict.fromkeys(each.resolve() for each in searched))
        self._options = [*(f"-I{each}" for each in self._searched), *(f"-D{each}" for each in sources.defines)]
        self._add_library_modules(sources)

    def ports(self, top: str, parameters: dict[str, str]) -> dict[str, Port]:
        """Those that are plain vectors. Unpacked arrays and interfaces are left out."""
        return (self._verilator_ports if self._simulator == "verilator" else self._icarus_ports)(top, parameters)

    def text(self, appended: str = "") -> str:
        """The sources and then `appended`, with includes and macros resolved, to be simulated in any folder."""
        result, last, gap = (self._folder / name for name in ("preprocessed.v", "appended.v", "gap.v"))
        last.write_text(appended)
        gap.write_text("\n")  # Icarus would join a last line that has no end to the next file's first.
        files = [each for path in (*self._files, last) for each in (path, gap)]
        if self._simulator == "verilator":  # It prints the text, and its warnings must not end up in that.
            self._run(["sh", "-c", 'exec "$@" >"$0"', result, self._tool.path, "-E", "-Wno-fatal"], files)
        else:
            self._run([self._tool.path, "-g2012", "-E", "-o", result], files)
        # The scratch folder's name is in Verilator's line marks, and would make every run a new build.
        text = result.read_text(errors="replace").replace(f"{self._folder}/", "")
        return re.sub(r'"([^"\\\n]{1,200})"', self._with_whole_path, text) if "$readmem" in text else text

    def _with_whole_path(self, string: re.Match[str]) -> str:
        found = next((each / string[1] for each in self._searched if (each / string[1]).is_file()), None)
        return string[0] if found is None else '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", str(found)))

    def _add_library_modules(self, sources: Sources) -> None:
        unused = {
            path.stem: path.resolve()
            for folder in reversed(sources.library_folders)
            for suffix in reversed(sources.library_suffixes)
            for path in folder.glob(f"*{suffix}")
        }
        while unused:
            text = self.text()
            defined = set(re.findall(rf"\b(?:module|interface)\s+({NAME})", text))
            instantiated = set(re.findall(rf"\b({NAME})(?=\s*#\s*\(|\s+{NAME}\s*[(\[])", text))
            if not (missing := sorted(unused.keys() & (instantiated - defined))):
                return
            self._files += [unused.pop(name) for name in missing]

    def _verilator_ports(self, top: str, parameters: dict[str, str]) -> dict[str, Port]:
        options = ["--cc", "-O0", "-Wno-fatal", "-Wno-lint", "--no-timing", "--prefix", "Vtop", "-Mdir", "."]
        values = [f"-G{name}={value}" for name, value in parameters.items()]
        self._run([self._tool.path, *options, "--top-module", top, *values], self._files)
        declared = re.findall(r"VL_(IN|OUT)(?:\d+|W)?\(&(\w+),(\d+),(\d+)", (self._folder / "Vtop.h").read_text())
        return {_unmangled(name): Port(way == "IN", int(high) - int(low) + 1) for way, name, high, low in declared}

    def _icarus_ports(self, top: str, parameters: dict[str, str]) -> dict[str, Port]:
        values = [f"-P{top}.{name}={value}" for name, value in parameters.items()]
        self._run([self._tool.path, "-g2012", "-s", top, "-o", "top.vvp", *values], self._files)
        program = (self._folder / "top.vvp").read_text(errors="replace")
        name = re.escape(top)
        scope = re.search(rf'\.scope module, "{name}" "{name}" \d+ \d+;\n((?: .*\n)*)', program)
        declared = re.findall(r'\.port_info \d+ /(INPUT|OUTPUT) (\d+) "(.*)";', scope[1] if scope else "")
        return {name: Port(way == "INPUT", int(bits)) for way, bits, name in declared}

    def _run(self, command: Sequence[str | Path], files: Sequence[Path]) -> None:
        lines: list[str] = []
        try:
            whole = [*command, *self._options, *files]
            process.run(whole, cwd=self._folder, env=self._tool.environment(), on_line=lines.append)
        except ToolError:
            hint = " (--sim verilator takes more of SystemVerilog)" if self._is_past_icarus(lines) else ""
            cause = process.likely_cause(lines)
            raise ValueError(f"the design does not compile on {self._simulator}: {cause}{hint}") from None

    def _is_past_icarus(self, lines: list[str]) -> bool:
        return self._simulator == "icarus" and any("syntax error" in line or "sorry" in line for line in lines)


def _unmangled(name: str) -> str:
    """Verilator marks C++ keywords, and writes `$` and a second underscore by their codes."""
    return re.sub(r"__0([0-9A-F]{2})", lambda code: chr(int(code[1], 16)), name.removeprefix("__SYM__"))
