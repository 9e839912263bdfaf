"""`python photo.py [PHOTO]` writes a photo as ImageNet's networks take it: photo.npy, and its bare floats as photo.bin.

The default is matplotlib's portrait of Grace Hopper.
"""

import sys
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageOps

SAMPLE = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels(photo: Image.Image, size: int = 224) -> np.ndarray:
    """The square in its middle, as float32 [1, 3, size, size]."""
    square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (size, size))
    normalised = (np.asarray(square) / 255 - MEAN) / DEVIATION
    return normalised.transpose(2, 0, 1)[None].astype(np.float32, order="C")


if __name__ == "__main__":
    values = pixels(Image.open(sys.argv[1] if sys.argv[1:] else SAMPLE))
    np.save("photo.npy", values)
    values.tofile("photo.bin")
