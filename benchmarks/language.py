"""SmolLM2 under `rowwise`: its layers and its decoding on the default tile behind `dram`, and its accuracy."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

import bwgmma
from benchmarks.common import table
from bwgmma.language.model import Pass
from bwgmma.language.source import Source
from bwgmma.language.text import Tokenizer
from bwgmma.language.timeline import JobTime

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")
ENGINES = ("array", "vector", "softmax", "load", "store")


@functools.cache
def tokens() -> list[int]:
    return Tokenizer(Source(NAME)).encode(" ".join(TEXT.read_text().split()))


def _one_layer(prompt_tokens: int, new_tokens: int) -> tuple[list[Pass], int]:
    """The first layer, and a head of 16 tokens. Each layer has the same jobs, and no job's time depends on its data."""
    model, simulator = bwgmma.load_model(NAME), bwgmma.Simulator(memory="dram")
    whole = model.network
    head = dataclasses.replace(whole.head, codes=whole.head.codes[:16], scales=whole.head.scales[:, :16])
    model.network = dataclasses.replace(whole, body=tuple(step for step in whole.body if step.layer == 0), head=head)
    passes, wanted = (model.passes(tokens()[:prompt_tokens], new_tokens, each) for each in (simulator, "model"))
    assert [each.logits.tobytes() for each in passes] == [each.logits.tobytes() for each in wanted]
    return passes, simulator.macs_per_cycle


def _show_jobs(done: Pass, peak: int) -> None:
    def row(name: str, jobs: list[JobTime]) -> list[str]:
        cycles = sum(job.cycles for job in jobs)
        macs = sum(job.task.step.macs(job.task.tokens) for job in jobs)
        read = sum(job.task.step.bytes_read(job.task.tokens) for job in jobs)
        busy = (f"{sum(job.busy[engine] for job in jobs):,}" for engine in ENGINES)
        return [name, f"{cycles:,}", f"{macs / (peak * cycles):.1%}", f"{read / cycles:.2f}", *busy]

    assert done.timing and done.timing.jobs
    jobs = [job for job in done.timing.jobs if job.task.step.layer is not None]
    head = ["Job", "Cycles", "Use of peak", "Bytes of weights and cache a cycle", *(f"{x} busy" for x in ENGINES)]
    table(head, [*(row(job.task.step.name, [job]) for job in jobs), row("**The layer**", jobs)])


def layer() -> None:
    """Each job's cycles at 128 tokens, taken within the chain."""
    [prompt], peak = _one_layer(128, 1)
    _show_jobs(prompt, peak)


def decoded_layer() -> None:
    """The same for one token after 16. `make answer` measures whole tokens."""
    (_, decoded), peak = _one_layer(16, 2)
    _show_jobs(decoded, peak)


def accuracy() -> None:
    """Needs torch and transformers."""
    import torch  # pyright: ignore[reportMissingImports]
    import transformers  # pyright: ignore[reportMissingImports]

    ids, reference = tokens()[:512], transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    with torch.no_grad():
        wanted = _log_softmax(reference(torch.tensor([ids])).logits[0].numpy())
    divergence = (np.exp(wanted) * (wanted - _log_softmax(bwgmma.load_model(NAME).logits(ids)))).sum(axis=1).mean()
    print(f"Mean KL divergence from FP32 over {len(ids)} tokens, on the model backend: {divergence:.4f} nats")


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
