"""The job that takes rows through steps of the vector unit, in one pass over memory."""
