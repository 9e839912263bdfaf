"""Failures outside the caller's arguments."""

from bwgmma.rtl.export.errors import ToolError as ToolError


class SimulationError(ToolError):
    """The simulated hardware hung, or broke a rule of its ports."""
