"""Fine-tunes the last blocks of distilgpt2 with all three products of each linear layer in FP8, beside FP32.

Both runs see the same text in the same order. Needs torch, transformers and matplotlib.
"""

import argparse
from pathlib import Path
from typing import Any

import torch  # pyright: ignore[reportMissingImports]
import transformers  # pyright: ignore[reportMissingImports]
from matplotlib.figure import Figure
from tqdm import tqdm

import bwgmma
import bwgmma.pytorch
from bwgmma.api.quantized import RECIPES

MODEL = "distilbert/distilgpt2"
WINDOW, HELD_OUT, LEARNING_RATE = 128, 256, 3e-5
DEFAULT_TEXT = Path(__file__).parents[1] / "LICENSE"


def fine_tune(name: str, batches: Any, held_out: Any, blocks: int, **fp8: Any) -> list[float]:
    """The loss at each step. `fp8` goes to `replace_linear`."""
    # Without dropout, only the rounding differs between the runs.
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    model.requires_grad_(False)
    trained = model.transformer.h[-blocks:].requires_grad_(True)
    if fp8:
        bwgmma.pytorch.replace_linear(trained, **fp8)

    def loss_on(tokens: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:])

    optimizer, losses = torch.optim.AdamW(trained.parameters(), LEARNING_RATE), []
    before = loss_on(held_out).item()
    for tokens in tqdm(batches, name):
        (loss := loss_on(tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{name}: loss on the held-out text {before:.3f} before, {loss_on(held_out).item():.3f} after")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="default: our licence")
    parser.add_argument("--recipe", choices=RECIPES, default="rowwise", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help=f"each of {WINDOW} tokens (default: %(default)s)")
    parser.add_argument("--blocks", type=int, choices=range(1, 7), default=2, help="to train (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the text's order and of the rounding")
    parser.add_argument("-o", "--plot", type=Path, default=Path("build/plots/fine_tuning.png"))
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} does not exist")
    if options.steps < 1 or not 0 <= options.seed < 2**32:
        parser.error("--steps must be at least 1, and --seed must fit 32 bits")
    text = " ".join(options.text.read_text(errors="replace").split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < HELD_OUT + WINDOW:
        parser.error(f"{options.text} has {len(tokens)} tokens, and {HELD_OUT + WINDOW} are needed")
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    windows, order = tokens[HELD_OUT:].unfold(0, WINDOW, 1), torch.Generator().manual_seed(options.seed)
    batches = windows[torch.randint(len(windows), (options.steps,), generator=order)]

    fp8 = {
        "recipe": options.recipe,
        "fp8_backward": True,
        "seed": options.seed,
        "backend": bwgmma.Model(progress=False),
    }
    runs = {"FP32": {}, f"{options.recipe}, with E5M2 gradients": fp8}
    losses = [fine_tune(name, batches, tokens[:HELD_OUT], options.blocks, **each) for name, each in runs.items()]
    print(f"the two losses differ by at most {max(abs(x - y) for x, y in zip(*losses, strict=True)):.3f} in any step")

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, each, style in zip(runs, losses, ("-", "o--"), strict=True):
        axes.plot(range(1, len(each) + 1), each, style, label=name, markersize=3)
    axes.set(xlabel="Step", ylabel="Training loss, in nats a token", title="Fine-tuning distilgpt2")
    axes.legend()
    figure.savefig(options.plot, dpi=100)
    print(f"drew {options.plot}")


if __name__ == "__main__":
    main()
