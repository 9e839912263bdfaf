"""Icarus, Verilator, Yosys and Zig: the user's own if new enough, otherwise conda-forge's, in the cache."""

import asyncio
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.cache import cache_root, cached, digest


@dataclass(frozen=True)
class Requirement:
    program: str
    version_flag: str
    oldest: str
    packages: tuple[str, ...]
    unused: tuple[str, ...] = ()  # Patterns of what they install and we never open. It is deleted.
    left_out: tuple[str, ...] = ()  # Packages that they depend on and we never use. They are not fetched.


UNUSED_BY_VERILATOR = (
    "*/sysroot/usr/lib64/locale",
    *(f"libexec/gcc/*/*/{compiler}" for compiler in ("cc1", "cc1obj", "cc1objplus", "lto1")),
    *("lib/gcc/*/*/libstdc++*.a", "lib/gcc/*/*/lib*san.*", "lib/lib*san.*"),
    *("bin/python*", "lib/python*"),  # Only Verilator's makefiles call Python.
)
UNUSED_BY_ZIG = ("lib/zig/libc", "etc/conda")  # A kernel is freestanding.
ICARUS = Requirement("iverilog", "-V", "12.0", ("iverilog==13_0",))
VERILATOR = Requirement(
    "verilator",
    "--version",
    "5.036",
    ("verilator==5.052", "gxx==16.2.0"),
    UNUSED_BY_VERILATOR,
    ("python", "libsanitizer", "tzdata"),
)
YOSYS = Requirement("yosys", "-V", "0.62", ("yosys==0.69",))
ZIG = Requirement("zig", "version", "0.15", ("zig==0.15.2",), UNUSED_BY_ZIG)
TOOLS = {"icarus": ICARUS, "verilator": VERILATOR, "yosys": YOSYS, "zig": ZIG}


@dataclass(frozen=True)
class Tool:
    path: Path
    version: str

    def environment(self) -> dict[str, str]:
        """Its folder goes last on PATH, because a conda environment brings its own Python and compiler."""
        env = {**os.environ, "PATH": os.pathsep.join([*os.get_exec_path(), str(self.path.parent)])}
        if self.path.is_relative_to(cache_root()):
            env.pop("VERILATOR_ROOT", None)  # It would point at the user's older Verilator.
        return env


def find(requirement: Requirement) -> Tool:
    return _find(requirement, os.environ.get("PATH"), cache_root())


@cache
def _find(requirement: Requirement, search_path: str | None, _cache_root: Path) -> Tool:
    problem = "is not on PATH"
    if found := shutil.which(requirement.program, path=search_path):
        version = _version(Path(found), requirement)
        if _ordered(version) >= _ordered(requirement.oldest):
            return Tool(Path(found), version)
        problem = f"on PATH is version {version}"
    need = f"{requirement.program} {problem} ({requirement.oldest} or newer is needed)"
    prefix = conda_environment(
        requirement.program, requirement.packages, need, requirement.unused, requirement.left_out
    )
    program = prefix / "bin" / requirement.program
    return Tool(program, _version(program, requirement))


def conda_environment(
    name: str, packages: tuple[str, ...], need: str, unused: tuple[str, ...] = (), left_out: tuple[str, ...] = ()
) -> Path:
    """A prefix in the cache that holds these packages. `need` says why, in messages."""

    def install(prefix: Path) -> None:
        if os.environ.get("BWGMMA_NO_INSTALL"):
            raise ToolError(f"{need}, and BWGMMA_NO_INSTALL forbids installing it")
        process.notice(f"{need}; installing it from conda-forge into {prefix}")
        try:
            asyncio.run(_install(packages, prefix, left_out))
        except Exception as error:
            cause = " ".join(str(error).split())
            raise ToolError(f"{need}, and installing it from conda-forge failed: {cause}") from None
        for path in [path for pattern in unused for path in prefix.glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    # In a thread of its own, because a notebook's thread already runs an event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(cached, f"tools/{name}-{digest((*packages, *unused))[:8]}", install).result()


async def _install(packages: tuple[str, ...], prefix: Path, left_out: tuple[str, ...]) -> None:
    import rattler

    # Beside the prefix, so that its files can be hard links. Kept, the downloads would hold on to what is unused.
    downloads = prefix.with_name(f"{prefix.name}-downloads")
    try:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        by_name = {record.name.normalized: record for record in records}
        needs = {name: record.depends for name, record in by_name.items() if name not in left_out}
        await rattler.install(
            [by_name[name] for name in _reached(packages, needs)],
            prefix,
            cache_dir=downloads / "packages",
            show_progress=False,
        )
    finally:
        shutil.rmtree(downloads, ignore_errors=True)


def _reached(specs: Iterable[str], needs: Mapping[str, Iterable[str]]) -> set[str]:
    """The packages in `needs` to which these specifications lead."""
    pending, reached = list(specs), set()
    while pending:
        name = re.split(r"[\s=<>!~\[]", pending.pop())[0]
        if name in needs and name not in reached:
            reached.add(name)
            pending += needs[name]
    return reached


def _version(program: Path, requirement: Requirement) -> str:
    try:
        banner = process.run([program, requirement.version_flag], env=Tool(program, "").environment(), silence=60)
    except ToolError:
        return "0 (it does not run)"
    return found[0] if (found := re.search(r"\d+\.\d+", banner)) else "0 (unknown)"


def _ordered(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
