"""The engines' activity in the Trace Event format, which Perfetto opens. A cycle shows as a microsecond."""

import json
from collections.abc import Iterable

from bwgmma.model.tile.registers import ACTIVITY


def trace_of(activity: Iterable[tuple[int, int]], end: int) -> bytes:
    """`activity` has the cycle of each change, and from then on a bit for each engine at work."""
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": n + 1, "args": {"name": engine}}
        for n, engine in enumerate(ACTIVITY)
    ]
    since: dict[int, int] = {}
    for cycle, bits in (*activity, (end, 0)):
        for n, engine in enumerate(ACTIVITY):
            if bits >> n & 1:
                since.setdefault(n, cycle)
            elif n in since:
                start = since.pop(n)
                events.append({"ph": "X", "name": engine, "pid": 1, "tid": n + 1, "ts": start, "dur": cycle - start})
    return json.dumps({"traceEvents": events}).encode()
