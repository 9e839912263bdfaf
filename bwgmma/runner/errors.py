"""Apart from the emulator, so that naming the error does not load it."""


class KernelError(RuntimeError):
    """A kernel faulted, or did not end properly."""
