"""Language models as chains of jobs: on the tile's model, and on its RTL."""

import json
from pathlib import Path

import numpy as np
import pytest

import bwgmma
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.requests import issue
from bwgmma.networks.language.chain import Chain
from bwgmma.networks.language.steps import EMBEDDED, Attend, Project
from bwgmma.networks.language.timeline import job_times
from bwgmma.tb.sim.tile.link import TileLink
from tests.support.checkpoints import CONFIGS, assert_close, slow_unless
from tests.support.checkpoints import folders as folders
from tests.support.oracles import same_bits
from tests.support.tiles import DEFAULT, SMALL

WAIT = issue("tcgen05_cp_wait")
NAMES = [*CONFIGS, "key bias"]
QUICK = [("mistral", "tensor", 18), ("key bias", "rowwise", 18), ("wide", "block128", 1)]


def started(chain, memory, tasks):
    return chain.write_jobs(memory, [job for _, job in chain.jobs(tasks)])


@pytest.mark.parametrize(
    ("name", "recipe", "length"),
    [
        slow_unless((name, recipe, length) in QUICK, name, recipe, length)
        for name in NAMES
        for recipe in ("tensor", "rowwise", "block128")
        for length in (1, 18, 127, 260)
    ],
)
def test_the_jobs_give_the_model_backends_bits(folders, rng, name, recipe, length):
    model, ids = bwgmma.load_model(folders[name], recipe), rng.integers(0, 75, length)
    passes, table = model.passes(ids, 3, stop=()), model.network.embedding
    chain = Chain(DEFAULT, passes[0].tasks, table[ids], length + 2)
    with chain.image.load() as memory:
        memory.bytes[:] = 0xFF  # NaNs, in whatever no job has written yet.
        for address, data in chain.image.contents.items():
            memory.write(address, data)
        tile = TileModel(DEFAULT, memory)
        for wanted in passes:
            tile.exchange([started(chain, memory, wanted.tasks), WAIT], answers=1)
            assert not tile.registers["job_fault"]
            same_bits(chain.read_logits(memory, wanted.tasks[-1]), wanted.logits)
            chain.write_rows(memory, table[[wanted.token]])


@pytest.mark.parametrize("name", [slow_unless(name in ("llama", "gpt2"), name) for name in CONFIGS])
def test_the_host_does_no_arithmetic(folders, rng, name):
    """An image that was made for one prompt gives another's logits on the bare RTL, from one instruction."""
    model, (first, second) = bwgmma.load_model(folders[name]), rng.integers(0, 75, (2, 32))
    tasks, table = model.network.tasks(range(32), 32), model.network.embedding
    chain = Chain(DEFAULT, tasks, table[first], 32)
    with chain.image.load() as memory:
        start, rows = started(chain, memory, tasks), chain.buffers[EMBEDDED]
        for n, token in enumerate(second):
            memory.write(rows.address + n * rows.stride, table[token])
        with TileLink(DEFAULT, "verilator", memory) as link:
            link.exchange([start, WAIT], answers=1)
        got = chain.read_logits(memory, tasks[-1])
    same_bits(got, model.logits(second))
    assert_close(folders[name], second, got)
    assert not np.array_equal(got, model.logits(first))


def test_a_sequence_has_one_simulator_and_a_pass_one_start(folders, monkeypatch):
    model, simulator, seen = bwgmma.load_model(folders["odd gpt2"]), bwgmma.Simulator(tile=DEFAULT), []
    exchange = TileLink.exchange

    def watched(link, requests, **options):
        seen.extend(link for each in requests if each.word == issue("run_job").word)
        return exchange(link, requests, **options)

    monkeypatch.setattr(TileLink, "exchange", watched)
    passes = model.passes([3, 4, 5], 2, simulator, stop=())
    assert len(seen) == 2 and seen[0] is seen[1]
    same_bits([each.logits for each in passes], [each.logits for each in model.passes([3, 4, 5], 2, stop=())])
    assert sum(each.timing.cycles for each in passes) == simulator.cycles
    for tasks, _, timing, _ in passes:
        assert [job.task for job in timing.jobs] == tasks
        assert timing.counters["instructions"] == 2  # The start, and the reading of the cycles.
        assert sum(job.cycles for job in timing.jobs) == timing.cycles
        assert sum(job.busy["array"] for job in timing.jobs) == timing.counters["array_busy"]
        assert [job.busy["array"] > 0 for job in timing.jobs] == [isinstance(x.step, Project | Attend) for x in tasks]
        assert [job.busy["softmax"] > 0 for job in timing.jobs] == [each.step.name == "attention" for each in tasks]


def test_jobs_are_timed_only_if_their_borders_are_sure():
    activity = [(50, 2), (60, 0), (70, 3), (80, 0), (140, 1), (150, 0)]
    first, second = job_times("ab", activity, 155, 50)
    assert (first.cycles, first.busy["load"], second.cycles, second.busy["array"]) == (80, 20, 75, 10)
    assert job_times("ab", activity, 155, 10) == []


def test_logits_on_the_rtl_have_the_model_backends_bits(folders):
    model = bwgmma.load_model(folders["wide"], "block128")
    same_bits(model.logits([7, 8, 130], bwgmma.Simulator(tile=DEFAULT)), model.logits([7, 8, 130]))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensor", "rowwise", "block128"])
@pytest.mark.parametrize("name", NAMES)
def test_decoding_on_the_rtl_into_a_second_block(folders, rng, name, recipe):
    model, ids = bwgmma.load_model(folders[name], recipe), rng.integers(0, 75, 127)
    backends = bwgmma.Simulator(tile=DEFAULT, memory="dram"), "model"
    got, wanted = (model.passes(ids, 3, each, stop=()) for each in backends)
    same_bits([each.logits for each in got], [each.logits for each in wanted])


def test_the_command_reports_what_the_answer_cost(folders, command):
    words = "generate", folders["qwen2"], "--token-ids", "3,1,4", "--new-tokens", 2, "--past-end"
    report = command.json(*words, "--backend", "verilator", "--memory", "dram", "--check", "--trace", "t.json")
    assert report["tokens"] == command.json(*words)["tokens"] and report["same_bits"] is True
    assert report["cycles"] == report["prompt_cycles"] + report["decoding_cycles_per_token"]
    assert report["cycles"] == sum(report["cycles_by_step"].values())
    assert report["use_of_peak"] == report["macs"] / (512 * report["cycles"])
    assert 0 < report["decoding_bytes_per_cycle"] < 16
    assert (
        max(event.get("ts", 0) for event in json.loads(Path("t.json").read_text())["traceEvents"])
        > report["prompt_cycles"]
    )


@pytest.mark.slow
def test_the_check_can_fail(folders, command, monkeypatch):
    read = Chain.read_logits
    monkeypatch.setattr(Chain, "read_logits", lambda *given: np.nextafter(read(*given), np.float32(0)))
    words = "--token-ids", "1", "--new-tokens", 1, "--backend", "verilator", "--check"
    command.refuses("generate", folders["wide"], *words, because="logits differ")
    assert "cycles in attention" in command.out


def test_a_tile_that_cannot_run_a_model_says_why(folders):
    model = bwgmma.load_model(folders["llama"])
    for tile, because in [(SMALL, "without the vector unit"), (bwgmma.TileConfig(tmem_kib=16), "needs 32 KiB")]:
        with pytest.raises(ValueError, match=because):
            model.logits([1], bwgmma.Simulator(tile=tile))
    with pytest.raises(ValueError, match="built without"):
        bwgmma.load_model(folders["llama"], profile="h100").logits([1], bwgmma.Simulator(tile=DEFAULT))
