"""Apart from the generator, so that naming the error does not load Amaranth."""


class ToolError(RuntimeError):
    """A simulator, compiler or synthesis tool is missing or has failed."""
