"""Published networks on the default tile behind `ddr3`: their use of peak, and how close they stay to FP32."""

import numpy as np
import onnx

import bwgmma
from benchmarks.common import table
from benchmarks.language import MEMORY
from benchmarks.published import NETWORKS
from bwgmma.accuracy.layers import cosines, evaluated

HEAD = ("Network", "GMACs", "Mean cosine to FP32", "Estimated cycles", "Estimated use of peak")


def estimated() -> None:
    """It takes about three minutes."""
    table(HEAD, (_row(name, on_rtl=False) for name in NETWORKS))


def simulated(*names: str) -> None:
    """Each runs whole on Verilator, and must give the model backend's bits. All five take about an hour."""
    head = [*HEAD, "Cycles on the RTL", "Use of peak", "The estimate's error"]
    table(head, (_row(name, on_rtl=True) for name in names or NETWORKS))


def _row(name: str, *, on_rtl: bool) -> list[str]:
    """No job's time depends on its data, so the first sample gives the cycles."""
    file, samples, features = NETWORKS[name]
    path, (first, *others) = file(), samples()
    network = bwgmma.load_network(path, shapes={key: values.shape for key, values in first.items()})
    estimator, output, model = bwgmma.Estimator(memory=MEMORY), network.outputs[0].name, onnx.load(path)
    results = [network.run(first, estimator), *map(network.run, others)]
    similarities = [
        cosines(features(found[output], inputs), features(evaluated(model, inputs, [output])[output], inputs))
        for inputs, found in zip([first, *others], results, strict=True)
    ]

    def cost(cycles: int) -> list[str]:
        return [f"{cycles:,}", f"{network.macs / (cycles * estimator.macs_per_cycle):.1%}"]

    row = [name, f"{network.macs / 1e9:.2f}", f"{np.mean(similarities):.4f}", *cost(estimator.cycles)]
    if not on_rtl:
        return row
    simulator = bwgmma.Simulator(memory=MEMORY)
    for key, values in network.run(first, simulator).items():
        assert values.tobytes() == results[0][key].tobytes(), "the RTL and the model backend differ"
    error = estimator.cycles / simulator.cycles - 1
    return [*row, *cost(simulator.cycles), f"{error:+.2%}"]
