"""Parts that are no unit of their own: streams, pipelines, RAMs, adders and the rounder."""
