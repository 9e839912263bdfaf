"""Reading the results that were recorded on real GPUs."""

import json

import numpy as np

from bwgmma.model.formats import E4M3, FORMATS, SCALE_DTYPE
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product


def recordings(folder):
    """(name, operands, c, product, d) for every file and every line."""
    for path in sorted(folder.glob("*.npz")):
        _, operand, result, rule = path.stem.split("_", 3)
        product, data = Product.of(rule, FORMATS[operand], FORMATS[operand], FORMATS[result]), np.load(path)
        yield (
            path.stem,
            Matrices(data["a"][:, None], data["b"][..., None]),
            data["c"].view(product.c.dtype),
            product,
            data["d"],
        )
    for case in map(json.loads, (folder / "b200_tcgen05.jsonl").read_text().splitlines()):
        product = Product.of(case["rule"], *(FORMATS[case[key]] for key in ("fa", "fb", "out")))
        a, b, c, d = (
            np.array(case[key], fmt.code_dtype).reshape(-1)
            for key, fmt in zip("abcd", (product.a, product.b, product.c, product.c), strict=True)
        )
        operands = Matrices(a[None, None], b[None, :, None])
        if "fs" in case:
            sa, sb = (
                np.uint8(case[key]).view(SCALE_DTYPE if case["fs"] == "ue8m0" else E4M3.dtype) for key in ("sa", "sb")
            )
            operands = Matrices(operands.a, operands.b, (sa[None, None], sb[None, :, None]), None, len(a) // len(sa))
        yield case["name"], operands, c.view(product.c.dtype), product, d
