"""Make real embeddings for the K-means race, with public models. Needs torch and transformers.

    python experiments/benchmarks/embeddings.py tokens    OUT.npy TAR...
    python experiments/benchmarks/embeddings.py sentences OUT.npy FOLDER...

Tokens are DINOv2-small's patch tokens of images in the tars. Sentences come from the docstrings
of the Python files in the folders, through all-MiniLM-L6-v2. Both are 384 wide.
"""

import argparse
import io
import random
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, AutoTokenizer

IMAGENET_MEAN, IMAGENET_SPREAD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def tokens(tars: list[str], count: int) -> Iterator[torch.Tensor]:
    model, files = AutoModel.from_pretrained("facebook/dinov2-small"), []
    for path in tars:
        with tarfile.open(path) as tar:
            files += [file.read() for file in map(tar.extractfile, tar) if file]
    files = random.Random(0).sample(files, -(-count // 256))
    for start in range(0, len(files), 16):
        images = [Image.open(io.BytesIO(file)) for file in files[start : start + 16]]
        x = np.array([image.convert("RGB").resize((224, 224)) for image in images]) / 255
        pixels = torch.tensor((x - IMAGENET_MEAN) / IMAGENET_SPREAD, dtype=torch.float32)
        yield model(pixels.permute(0, 3, 1, 2)).last_hidden_state[:, 1:].flatten(0, 1)


def sentences(folders: list[str], count: int) -> Iterator[torch.Tensor]:
    name, found = "sentence-transformers/all-MiniLM-L6-v2", set()
    model, tokenize = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for file in (file for folder in folders for file in Path(folder).rglob("*.py")):
        for text in re.findall(r'"""(.*?)"""', file.read_text(errors="replace"), re.S):
            found |= set(re.findall(r"\b[A-Z][A-Za-z ,'()-]{20,160}\.", " ".join(text.split())))
    chosen = sorted(random.Random(0).sample(sorted(found), min(count, len(found))), key=len)
    for start in range(0, len(chosen), 256):
        batch = tokenize(chosen[start : start + 256], padding=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        yield (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=["tokens", "sentences"])
    parser.add_argument("out")
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--count", type=int, default=250_000)
    args = parser.parse_args()
    make = tokens if args.kind == "tokens" else sentences
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        x = torch.cat([batch.float() for batch in make(args.sources, args.count)]).numpy()
    np.save(args.out, x[np.random.default_rng(0).permutation(len(x))[: args.count]])
    print(f"Wrote {min(len(x), args.count):,} rows to {args.out}")


if __name__ == "__main__":
    main()
