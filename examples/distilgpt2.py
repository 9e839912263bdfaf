"""distilgpt2 with every linear layer and all attention of its six blocks on the tile's RTL.

Needs torch and transformers. Embeddings, layer norms, GELU and the output head stay in FP32 on the host.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import torch  # pyright: ignore[reportMissingImports]
import transformers  # pyright: ignore[reportMissingImports]

import bwgmma
import bwgmma.pytorch

MODEL = "distilbert/distilgpt2"
PROMPT_TOKENS, WINDOW = 32, 512
PROMPT = (
    "The lighthouse keeper climbed the stairs every evening at dusk, trimmed the wick, wound the clockwork "
    "and then sat down by the window to watch the ships sail into the"
)
DEFAULT_TEXT = Path(__file__).parents[1] / "LICENSE"


def load(backend: bwgmma.Backend | None) -> Any:
    """On this backend in FP8, or with None as it comes."""
    if backend is None:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()

    name = bwgmma.pytorch.register_attention(f"bwgmma_{backend.name}", backend=backend)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=name).eval()
    bwgmma.pytorch.replace_linear(model.transformer, backend=backend)
    return model


def perplexity(model: Any, tokens: Any) -> float:
    windows = [window for window in tokens.split(WINDOW, dim=1) if window.shape[1] > 1]
    losses = [
        torch.nn.functional.cross_entropy(model(each).logits[0, :-1], each[0, 1:], reduction="sum") for each in windows
    ]
    return math.exp(sum(losses) / sum(each.shape[1] - 1 for each in windows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default=PROMPT, help=f"its first {PROMPT_TOKENS} tokens are used")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="for perplexity (default: our licence)")
    parser.add_argument("--only", choices=("rtl", "perplexity"))
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} does not exist")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    golden, reference, agrees = load(bwgmma.Model(progress=False)), load(None), True

    if options.only != "perplexity":
        tokens = tokenizer(options.prompt, return_tensors="pt").input_ids[:, :PROMPT_TOKENS]
        simulator, started = bwgmma.Simulator("verilator"), time.monotonic()
        logits = load(simulator)(tokens).logits
        print(f"{tokens.shape[1]} tokens: {tokenizer.decode(tokens[0])!r}")
        for name, each in (("RTL", logits), ("FP32", reference(tokens).logits)):
            print(f"next tokens, {name}:", *(repr(tokenizer.decode(token)) for token in each[0, -1].topk(5).indices))
        busy = simulator.counters["array_busy"] / simulator.cycles
        print(f"{simulator.cycles:,} cycles, the array busy in {busy:.0%}; {time.monotonic() - started:.0f} s")
        agrees = torch.equal(logits.view(torch.int32), golden(tokens).logits.view(torch.int32))
        print(f"the model backend gives {'the same' if agrees else 'DIFFERENT'} bits in {logits.numel():,} logits")

    if options.only != "rtl":
        text = " ".join(options.text.read_text(errors="replace").split())
        tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, : 8 * WINDOW]
        fp8, fp32 = perplexity(golden, tokens), perplexity(reference, tokens)
        print(f"perplexity on {tokens.shape[1]:,} tokens: {fp8:.2f} in FP8, {fp32:.2f} in FP32")
    return int(not agrees)


if __name__ == "__main__":
    with torch.no_grad():
        raise SystemExit(main())
