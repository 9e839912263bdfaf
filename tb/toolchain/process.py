"""Running other programs: with a time limit, and without leaving any behind."""

import contextlib
import errno
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from bwgmma.tb.errors import ToolError

SILENCE_SECONDS = 1800
STARTING = threading.Lock()  # Whoever keeps it keeps any more programs from starting.
_stopping = threading.Event()


@contextlib.contextmanager
def workers(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool of threads. If the block is interrupted, the programs that they run are stopped."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    except KeyboardInterrupt:
        _stopping.set()
        pool.shutdown(cancel_futures=True)
        _stopping.clear()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def notice(message: str) -> None:
    """Tells the user why there will be a wait."""
    print(f"bwgmma: {message}", file=sys.stderr, flush=True)


def own_command(*words: str | Path) -> str:
    """A `bwgmma` command for the user to type, which works whether or not this environment is activated."""
    script, on_path = Path(sysconfig.get_path("scripts"), "bwgmma"), shutil.which("bwgmma")
    if not script.is_file():
        start = [sys.executable, "-m", "bwgmma"]
    elif on_path and script.samefile(on_path):
        start = ["bwgmma"]
    else:
        start = [script.relative_to(Path.cwd()) if script.parent.parent.is_relative_to(Path.cwd()) else script]
    return shlex.join(map(str, [*start, *words]))


def install_command(extra: str) -> str:
    """The command that adds one of bwgmma's extras to this environment."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"bwgmma[{extra}]"])


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], object] | None = None,
    silence: float = SILENCE_SECONDS,
) -> str:
    """The program's output. It is stopped if it neither ends nor prints for `silence` seconds."""
    name = Path(command[0]).name
    lines: list[str] = []
    with started(command, cwd, env, subprocess.PIPE) as process:
        assert process.stdout is not None
        pending = b""
        while True:
            wait_for_output(name, process.stdout, silence)
            chunk = os.read(process.stdout.fileno(), 1 << 16)
            *complete, pending = (pending + (chunk or b"\n")).split(b"\n")
            for line in complete:
                lines.append(line.decode(errors="replace"))
                if on_line:
                    on_line(lines[-1])
            if not chunk:
                break
        process.wait()
    if process.returncode:
        raise ToolError(f"{name} {_ending(process.returncode)}: {likely_cause(lines)}")
    return "\n".join(lines)


@contextlib.contextmanager
def started(
    command: Sequence[str | Path],
    cwd: Path | None,
    env: Mapping[str, str] | None,
    output: int | IO[bytes],
    pipes: Sequence[int] = (),
) -> Iterator[subprocess.Popen[bytes]]:
    """A program that is killed, with its children, if it still runs when the block ends."""
    try:
        with STARTING:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
                pass_fds=pipes,
            )
    except OSError as error:
        raise ToolError(f"cannot run {Path(command[0]).name}: {error.strerror}") from None
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def wait_for_output(name: str, pipe: IO[bytes], silence: float = SILENCE_SECONDS) -> None:
    deadline = time.monotonic() + silence
    while not _stopping.is_set():
        if select.select([pipe], [], [], 0.2)[0]:
            return
        if time.monotonic() > deadline:
            raise ToolError(f"{name} was stopped after {silence:g} seconds without output")
    raise ToolError(f"{name} was interrupted")


def likely_cause(lines: Sequence[str]) -> str:
    printed = [line.strip() for line in lines if line.strip()]
    errors = [line for line in printed if os.strerror(errno.ENOSPC) in line]
    errors += [line for line in printed if "error" in line.lower()]
    return errors[0] if errors else printed[-1] if printed else "no output"


def _ending(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"failed with status {status}"
