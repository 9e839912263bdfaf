"""`bwgmma generate`."""

import argparse
import json
import os
from collections import Counter
from typing import Any

from bwgmma import arguments
from bwgmma.backends import BACKENDS, SIMULATORS
from bwgmma.backends.model import Model
from bwgmma.backends.rtl import Simulator
from bwgmma.backends.tile import TileBackend
from bwgmma.cli import common
from bwgmma.files.outputs import Outputs
from bwgmma.files.trace import trace_of
from bwgmma.networks.language.architecture import architecture_of
from bwgmma.networks.language.decoding import Settings
from bwgmma.networks.language.model import MAX_TOKENS, LanguageModel, Pass
from bwgmma.networks.language.source import CONFIG, Source
from bwgmma.networks.language.text import Tokenizer
from bwgmma.networks.language.weights import RECIPES

NEW_TOKENS = 16


def register(commands: Any) -> None:
    parser = common.add_command(commands, "generate", run)
    parser.add_argument("name", metavar="NAME", help="a folder, or a model's name on the Hugging Face hub")
    parser.add_argument("--revision", help="a branch, tag or commit of a model on the hub (default: main)")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--prompt", metavar="TEXT")
    given.add_argument("--token-ids", type=_ids, metavar="N,N,...", help="in place of a prompt")
    parser.add_argument("--chat", action="store_true", help="put the prompt into the model's chat template")
    parser.add_argument(
        "--new-tokens", type=int, metavar="N", help=f"at most (default: {NEW_TOKENS}, or the checkpoint's lower limit)"
    )
    parser.add_argument("--past-end", action="store_true", help="go on after the model's end token")
    parser.add_argument("--recipe", choices=RECIPES, default="rowwise", help="default: %(default)s")
    parser.add_argument("--backend", choices=BACKENDS, default=Model.name, help="default: %(default)s")
    parser.add_argument("--check", action="store_true", help="compare the RTL's logits with the model backend's")
    common.add_tile_options(parser)
    common.add_json(parser)


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of integers with commas between") from None


def run(options: common.Options) -> int:
    """Continue a text with a Llama-family or GPT-2 model, always with the most likely token.

    The host tokenises, looks up embeddings and picks the tokens. Everything between runs on the tile.
    """
    if options.new_tokens is not None:
        arguments.integer("--new-tokens", options.new_tokens, 1, MAX_TOKENS)
    if options.check and options.backend not in SIMULATORS:
        raise ValueError("--check needs an RTL backend to compare with the model")
    if options.chat and options.prompt is None:
        raise ValueError("--chat needs --prompt")
    backend, outputs = common.backend_for(options), Outputs([])
    common.add_trace_to(outputs, options)
    outputs.check()
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would say that torch is missing.
    source = Source(options.name, options.revision)
    # What can be refused without the weights is refused before they are fetched.
    settings = Settings(source, architecture_of(source.json(CONFIG)).vocabulary)
    settings.rules()
    tokenizer, ids = None, options.token_ids
    if options.prompt is not None:
        tokenizer = Tokenizer(source)
        ids = tokenizer.encode(options.prompt, chat=options.chat)
    if not ids:
        raise ValueError("the prompt has no tokens")
    if (count := options.new_tokens or int(min(NEW_TOKENS, settings.limit(len(ids))))) < 1:
        raise ValueError("the prompt fills the checkpoint's max_length: give --new-tokens")
    stop = () if options.past_end else settings.end_tokens
    model = LanguageModel(source, options.recipe, options.profile)
    for note in model.notes:
        common.warn(note)
    passes = model.passes(ids, count, backend, stop=stop)

    new = [each.token for each in passes]
    facts: dict[str, Any] = {"text": tokenizer.continuation(ids, new)} if tokenizer else {}
    facts |= {"tokens": new, "prompt_tokens": len(ids), "ended": new[-1] in stop}
    facts |= {"commit": model.commit} if model.commit else {}
    facts |= {"recipe": model.recipe, "backend": backend.name}
    facts |= common.work_done(backend, sum(each.macs for each in passes))
    if isinstance(backend, TileBackend):
        facts |= _costs(passes, backend)
    if isinstance(backend, Simulator) and options.trace:
        outputs.write({"the trace": trace_of(backend.activity, backend.cycles)})
    if options.check:
        wanted = model.passes(ids, count, stop=stop)
        facts["same_bits"] = [x.logits.tobytes() for x in passes] == [x.logits.tobytes() for x in wanted]
    common.report(options, facts if options.json else _readable(facts))
    if not facts.get("same_bits", True):
        common.note("error: the logits differ from the model backend's")
        return 1
    return 0


def _costs(passes: list[Pass], backend: TileBackend) -> dict[str, Any]:
    timings = [each.timing for each in passes if each.timing]
    facts: dict[str, Any] = common.cycles_of(backend) | {"prompt_cycles": timings[0].cycles}
    facts["prompt_use_of_peak"] = passes[0].macs / (timings[0].cycles * backend.macs_per_cycle)
    if decoding := sum(timing.cycles for timing in timings[1:]):
        facts["decoding_cycles_per_token"] = decoding // (len(passes) - 1)
        facts["decoding_bytes_per_cycle"] = sum(each.bytes_read for each in passes[1:]) / decoding
        counts = {name: sum(each.counters[name] for each in timings[1:]) for name in timings[0].counters}
        facts["decoding_counters_per_token"] = common.ForPrograms({x: n // len(timings[1:]) for x, n in counts.items()})
    facts["cycles_by_step"] = by_step = Counter[str]()
    for job in (job for timing in timings for job in timing.jobs):
        by_step[job.operation.name] += job.cycles
    return facts


def _readable(facts: dict[str, Any]) -> dict[str, Any]:
    shown: dict[str, Any] = facts | {"tokens": ",".join(map(str, facts["tokens"]))}
    if "text" in facts:
        shown["text"] = json.dumps(facts["text"], ensure_ascii=False)
    for name, cycles in shown.pop("cycles_by_step", {}).items():
        shown[f"cycles in {name}"] = f"{cycles:,} ({cycles / facts['cycles']:.1%})"
    return shown
