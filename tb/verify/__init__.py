"""Our cases for other people's RTL."""
