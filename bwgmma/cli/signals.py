"""Ctrl-C, SIGTERM and SIGHUP end a command at once, and leave nothing behind.

An exception could not do that. Python raises it only between two steps of the main thread, an emulator's callback
swallows it, and other threads work on. So a thread of its own waits for the signal, cleans up and ends the process.
"""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import psutil

from bwgmma.files.atomic import DRAFTS
from bwgmma.tb.toolchain import process

ENDINGS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated", signal.SIGHUP: "hung up"}
SIGNALLED = 128  # A shell adds the signal's number to this.
DYING_SECONDS = 0.5


@contextlib.contextmanager
def ending_on_signals() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.ExitStack() as stack:
        others = set(psutil.Process().children())  # Those of a program that calls `main`.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        scratch: list[str] = []
        watchdog = threading.Thread(target=_watch, args=(reader, scratch, others), daemon=True)
        watchdog.start()
        stack.callback(os.close, reader)
        stack.callback(watchdog.join)
        stack.callback(os.close, writer)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in ENDINGS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: watchdog.join()))
        with contextlib.suppress(FileNotFoundError):  # Most commands need no temporary folder.
            scratch.append(stack.enter_context(_scratch_folder()))
        yield


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """One place for the temporary files of this process and of its tools."""
    usual = tempfile.gettempdir(), os.environ.get("TMPDIR")
    with tempfile.TemporaryDirectory(prefix="bwgmma-", ignore_cleanup_errors=True) as folder:
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        try:
            yield folder
        finally:
            tempfile.tempdir = usual[0]
            if usual[1] is None:
                del os.environ["TMPDIR"]
            else:
                os.environ["TMPDIR"] = usual[1]


def _watch(reader: int, scratch: list[str], others: set[psutil.Process]) -> None:
    while received := os.read(reader, 1):
        if received[0] in ENDINGS:
            _end(signal.Signals(received[0]), scratch, others)


def _end(number: signal.Signals, scratch: list[str], others: set[psutil.Process]) -> NoReturn:
    try:
        process.STARTING.acquire()
        _kill_tools(others)
        for draft in list(DRAFTS):
            draft.unlink(missing_ok=True)
        for folder in scratch:
            shutil.rmtree(folder, ignore_errors=True)
        os.write(2, b"\n" * os.isatty(2) + f"bwgmma: error: {ENDINGS[number]}\n".encode())
    finally:
        os._exit(SIGNALLED + number)


def _kill_tools(others: set[psutil.Process]) -> None:
    deadline = time.monotonic() + DYING_SECONDS
    while (tools := set(psutil.Process().children()) - others) and time.monotonic() < deadline:
        for tool in tools:
            with contextlib.suppress(ProcessLookupError, psutil.Error):
                if os.getpgid(tool.pid) == tool.pid:
                    os.killpg(tool.pid, signal.SIGKILL)
                tool.kill()
        psutil.wait_procs(tools, DYING_SECONDS)
