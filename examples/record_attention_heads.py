"""Records Q, K and V of one attention head from each block of distilgpt2, for the benches and tests.

Needs torch and transformers:  python examples/record_attention_heads.py tb/benches/distilgpt2_heads.npz
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]
import transformers  # pyright: ignore[reportMissingImports]

MODEL = "distilbert/distilgpt2"
TOKENS = 192
TEXT = """\
The ferry left the harbour a little after six, when the tide had turned and the gulls were following the \
fishing boats home. Most of the passengers stayed inside, but the old engineer stood at the rail and \
counted the lights along the shore. He had built half of them. The first, on the north pier, burned oil \
until the winter of the great storm; the second was lit by a cable that he had dragged across the mud \
with two horses and a borrowed cart. Nobody on board knew this, and he did not mind. A girl in a red \
coat asked him why the beam on the headland flashed three times and then went dark. He told her that \
every lighthouse has its own pattern, so that a sailor who is lost can read it like a name. She thought \
about that for a while, and then she asked who chose the names, and whether two lights had ever been \
given the same one by mistake. It had happened once, he said, and a ship full of oranges had ended up in \
the wrong country."""


def record() -> dict[str, np.ndarray]:
    """float16 arrays [block, token, 64]. Block n gives its head 2n."""
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    projections: list[Any] = []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda _module, _inputs, out: projections.append(out[0]))
    with torch.no_grad():
        model(tokens[:, :TOKENS])
    heads = [qkv.reshape(TOKENS, 3, model.config.n_head, -1)[:, :, 2 * n] for n, qkv in enumerate(projections)]
    stacked = torch.stack(heads).numpy().astype(np.float16)
    return {name: stacked[:, :, n] for n, name in enumerate("qkv")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    heads = record()
    np.savez_compressed(parser.parse_args().output, q=heads["q"], k=heads["k"], v=heads["v"])
