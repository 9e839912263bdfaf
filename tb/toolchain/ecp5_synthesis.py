"""From Verilog to the cells of a Lattice ECP5, with Yosys. It is cached."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest
from bwgmma.tb.toolchain.synthesis import SILENCE_SECONDS

CONSTANT_MUX, WIDE_MUX = "ecp5_constant_mux.v", "ecp5_wide_mux.v"
WIRE_PS = 900  # Yosys assumes 300, and would let paths grow too long.
LOGIC_SHARE = 0.71  # Of the clock's period. The rest is for the long wires of a full chip.


def synthesise(top: str, files: Mapping[str, str], mhz: float, apart: Sequence[str] = ()) -> Path:
    """The netlist. `files` has the Verilog, and whatever that reads.

    ABC saves LUTs by letting every path grow as long as the clock allows, or as the longest must be. So the modules
    `apart` are each mapped alone.
    """
    yosys = tools.find(tools.YOSYS)
    script = _yosys_script(top, [name for name in files if name.endswith(".v")], mhz, apart)
    inputs = {**files, "script.ys": script}
    inputs |= {name: Path(__file__).with_name(name).read_text() for name in (CONSTANT_MUX, WIDE_MUX)}

    def make(folder: Path) -> None:
        process.notice(f"synthesising {top} for the ECP5; see {folder / 'yosys.log'}")
        for name, text in inputs.items():
            (folder / name).write_text(text)
        command = [yosys.path, "-q", "-l", "yosys.log", "script.ys"]
        process.run(command, cwd=folder, env=yosys.environment(), silence=SILENCE_SECONDS)

    return cached(f"fpga/{top}-{digest(yosys, sorted(inputs.items()))}", make) / "design.json"


def _yosys_script(top: str, sources: Sequence[str], mhz: float, apart: Sequence[str]) -> str:
    commands = [
        f"read_verilog {' '.join(sources)}",
        f"hierarchy -top {top}",
        *(f"setattr -mod -set keep_hierarchy 1 {module}" for module in apart),
        "setattr -set no_rw_check 1 bwgmma_*/m:*",  # No user of our RAMs reads a word in the cycle that writes it.
        "synth_ecp5 -run :coarse",
        "proc; flatten; opt_clean; opt_hier",  # Ports that are tied off, or left open, go.
        "synth_ecp5 -run coarse:map_luts",
        f"techmap -map {CONSTANT_MUX} t:$_MUX_; opt_expr; opt_clean",
        "muxcover -mux4=280 -mux8=500 -nodecode -nopartial",  # A two-way multiplexer costs 100.
        f"techmap -map {WIDE_MUX}",
        f"abc9 -script +{_abc_script(mhz).replace(' ', ',')}",
        "synth_ecp5 -run map_cells:check",
        "blackbox =A:whitebox",
        "write_json design.json",
    ]
    return "\n".join(commands) + "\n"


def _abc_script(mhz: float) -> str:
    """It maps twice, since the second round finds a smaller circuit in the first one's."""
    mapping = f"&if -W {WIRE_PS} -D {round(LOGIC_SHARE * 1e6 / mhz)};&mfs"
    return f"&scorr;&sweep;&dc2;&dch -f;{mapping};&st;&dch;{mapping}"
