"""The real cores. Their Verilog comes unmodified from the packages that LiteX uses."""

import importlib
from dataclasses import dataclass
from pathlib import Path

from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain.process import install_command


@dataclass(frozen=True)
class Core:
    name: str
    file: str

    def verilog(self) -> Path:
        package = f"pythondata_cpu_{self.name}"
        try:
            return Path(importlib.import_module(package).data_file(self.file))
        except (ImportError, OSError):
            raise ToolError(
                f"the CPU {self.name} needs {self.file} from the package {package.replace('_', '-')}: "
                f"install it with {install_command('cpus')}"
            ) from None

    def probe(self) -> str:
        return Path(__file__).with_name(f"probe_{self.name}.vh").read_text()


CORES = {core.name: core for core in (Core("vexriscv", "VexRiscv_Lite.v"), Core("picorv32", "picorv32.v"))}
