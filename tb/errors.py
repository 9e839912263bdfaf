"""Failures outside the caller's arguments."""


class ToolError(RuntimeError):
    """A simulator, compiler or synthesis tool is missing or has failed."""


class SimulationError(ToolError):
    """The simulated hardware hung, or broke a rule of its ports."""
