"""`python -m assurance.prove [NAME...]`: each claim must hold, and must fail once its fault is planted."""

import sys
import time

from assurance import (
    bus_claims,
    convert_claims,
    dot_claims,
    memory_claims,
    order_claims,
    progress_claims,
    span_claims,
    stream_claims,
)
from assurance.prover import Undecided

CLAIMS = convert_claims.CLAIMS | dot_claims.CLAIMS | stream_claims.CLAIMS | bus_claims.CLAIMS
CLAIMS |= order_claims.CLAIMS | memory_claims.CLAIMS | span_claims.CLAIMS | progress_claims.CLAIMS


def main(names: list[str]) -> int | str:
    if unknown := set(names) - CLAIMS.keys():
        return f"there is no claim {min(unknown)!r}, only {', '.join(CLAIMS)}"
    failures = 0
    for name in names or CLAIMS:
        start = time.monotonic()
        try:
            proved, missed = CLAIMS[name].holds(), CLAIMS[name].holds(with_fault=True)
        except Undecided as error:
            print(f"{name:26} UNDECIDED: {error}", flush=True)
            failures += 1
            continue
        outcome = f"{'proved' if proved else 'FALSE':7} planted fault {'MISSED' if missed else 'found':7}"
        bound = f"  for {cycles} cycles only" if (cycles := CLAIMS[name].cycles) else ""
        print(f"{name:26} {outcome} {time.monotonic() - start:5.0f} s{bound}", flush=True)
        failures += missed or not proved
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
