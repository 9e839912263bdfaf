"""What each recipe costs a language model: KL divergence from FP32, on the model backend. It needs `make torch`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import bwgmma
from benchmarks.common import table

MODEL, TEXT, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("/usr/share/common-licenses/GPL-3"), 128
ROWS: dict[str, dict[str, Any]] = {
    "None: powers of two": {},
    "`tensor`": {"recipe": "tensor"},
    "`rowwise`": {"recipe": "rowwise"},
    "`rowwise`, under the profile `h100`": {"recipe": "rowwise", "profile": "h100"},
    "`block128`": {"recipe": "block128"},
    "`mxfp8`": {"recipe": "mxfp8"},
    "`mxfp8`, scales rounded down": {"recipe": "mxfp8", "scale_rounding": "floor"},
    "`nvfp4`": {"recipe": "nvfp4"},
    "`mxfp4`": {"recipe": "mxfp4"},
}


def run(names: Iterable[str] = ROWS) -> None:
    import torch  # pyright: ignore[reportMissingImports]
    import transformers  # pyright: ignore[reportMissingImports]

    from bwgmma.pytorch import replace_linear

    text = " ".join(TEXT.read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    @torch.no_grad()
    def log_probabilities() -> Any:
        return model(tokens).logits[0].double().log_softmax(-1)

    reference = log_probabilities()

    def divergence(options: dict[str, Any]) -> str:
        replace_linear(model, skip="lm_head", backend=bwgmma.Model(progress=False), **options)
        return f"{(reference.exp() * (reference - log_probabilities())).sum(-1).mean():.3f}"

    table(("Recipe", "KL divergence, nats"), ((name, divergence(ROWS[name])) for name in names))
