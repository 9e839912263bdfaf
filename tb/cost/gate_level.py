"""A stream unit's mapped netlist in the place of a simulator."""

import numpy as np

from bwgmma.model.builds import UnitConfig
from bwgmma.rtl.export.design import Design
from bwgmma.tb.cost.switching import Circuit
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.job import OUTPUT_STREAM, Job, as_bytes, payload_ports
from bwgmma.tb.sim.simulation import Simulation


class GateLevel(Simulation):
    """Plays jobs at full rate, one after another without a reset."""

    def __init__(self, config: UnitConfig, design: Design, circuit: Circuit) -> None:
        self.config, self.design, self.cycles, self._circuit = config, design, 0, circuit
        self._nets = {name: circuit.port(name) for name in ("rst", *design.inputs, *design.outputs)}
        self._results: list[dict[str, float]] = []  # The joules so far, at each result of the last job.
        if "o_ready" in self._nets:
            circuit[self._nets["o_ready"]] = 1
        for level in (1, 0):
            circuit[self._nets["rst"]] = level
            circuit.settle()
            circuit.tick()

    def run(self, job: Job) -> dict[str, np.ndarray]:
        circuit, nets = self._circuit, self._nets
        rows = {name: list(np.unpackbits(as_bytes(x), axis=1, bitorder="little")) for name, x in job.values.items()}
        results: dict[str, list[np.ndarray]] = {name: [] for name in payload_ports(self.design.outputs, OUTPUT_STREAM)}
        done, waited, self._results = dict.fromkeys(job.transfers, 0), 0, []
        fed, source = job.feedback or (None, None)
        while done[OUTPUT_STREAM] < job.transfers[OUTPUT_STREAM]:
            for stream in job.sources:
                ports, n = payload_ports(self.design.inputs, stream), done[stream]
                offers = n < job.transfers[stream] and (fed not in ports or n < len(rows[fed]))
                circuit[nets[f"{stream}_valid"]] = offers
                for name in ports if offers else ():
                    circuit[nets[name]] = rows[name][n % len(rows[name])][: len(nets[name])]
            circuit.settle()
            fired = [
                x for x in done if all(circuit[nets[name]] for name in (f"{x}_valid", f"{x}_ready") if name in nets)
            ]
            for name in results if OUTPUT_STREAM in fired else ():
                results[name].append(circuit[nets[name]])
            if fed and source and OUTPUT_STREAM in fired:
                rows[fed].append(results[source][-1])
            circuit.tick()
            self._results += [dict(circuit.joules)] * (OUTPUT_STREAM in fired)
            done |= {stream: done[stream] + 1 for stream in fired}
            self.cycles, waited = self.cycles + 1, 0 if fired else waited + 1
            if waited > job.patience:
                raise SimulationError(f"the netlist of {self.design.top} hangs")
        return {name: np.packbits(each, axis=1, bitorder="little") for name, each in results.items()}

    def joules_per_result(self) -> dict[str, float]:
        """Over the second quarter of the last job's results, when the unit was full and had input left."""
        first, last = len(self._results) // 4, len(self._results) // 2
        return {
            name: (joules - self._results[first][name]) / (last - first) for name, joules in self._results[last].items()
        }

    def idle_joules(self, rng: np.random.Generator, cycles: int) -> float:
        """Of a cycle in which nothing is valid and all data inputs are random."""
        circuit, spent = self._circuit, []
        for _ in range(2 * cycles):
            for name, bits in self.design.inputs.items():
                if name != "o_ready":
                    circuit[self._nets[name]] = 0 if name.endswith("_valid") else rng.integers(0, 2, bits)
            circuit.settle()
            circuit.tick()
            spent.append(sum(circuit.joules.values()))
        return (spent[-1] - spent[-1 - cycles]) / cycles
