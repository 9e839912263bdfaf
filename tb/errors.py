"""Failures outside the caller's arguments."""

from bwgmma.rtl.errors import ToolError as ToolError


class SimulationError(ToolError):
    """The simulated hardware hung, or broke a rule of its ports."""
