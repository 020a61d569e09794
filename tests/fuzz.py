"""python -m tests.fuzz KIND SECONDS: damage sound files at random, and open them.

Each must load or raise ModelError, soon, in little memory, and leave no file behind.
"""

import gc
import gzip
import io
import logging
import random
import re
import shutil
import sys
import tempfile
import time
import tracemalloc
import zipfile
from collections import Counter
from pathlib import Path

from safetensors.torch import save

from model import ModelError
from model.files.faults import file_faults
from model.loading.assemble import open_model
from model.tokenization.youtokentome import YouTokenToMe
from mpu_compat.files.tensorflow import checksum
from mpu_compat.safe_load import load
from tests.archives import nemo_bytes
from tests.support import DATA, SAVED, saved_path

FOLDERS = {  # the file of a folder that is damaged
    "tensorflow": ("tensorflow-run", "checkpoint/run1/model-5.index"),
    "torch_dist": ("mcore-dist", "iter_0000300/.metadata"),
    "chunks": ("mcore-dist", "iter_0000300/__1_0.distcp"),
    "adapter": ("lora-adapter", "tuned/adapter_model.safetensors"),
    "module": ("whole-pickle", "model/tuned.pt"),
    "meta.pkl": ("nanogpt", "data/story/meta.pkl"),
    "world": ("rwkv-world", "rwkv_vocab_v20230424.txt"),
    "sentencepiece": ("sentencepiece", "model/spiece.model"),
}
GGUF = ("gpt2-q8_0", "llama-spm-q4_k_m")
KINDS = (
    "legacy",
    "zip",
    "pickle",
    "safetensors",
    "bpe",
    "tar",
    "tar.gz",
    "download",
    *FOLDERS,
    *GGUF,
)
MAX_SECONDS, MAX_BYTES = 10, 64 << 20
_NASTY = (
    b"\xff\xff\xff\x7f",
    b"\xff" * 8,
    b"\0" * 4,
    b"-1",
    b"99999999999",
    b"\n",
    b"(",
    b"R",
    b"h\x01",
    b"N",
    b"}",
    b"]",
)


def mutated(data, rng, span):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4, 16))):
        at, size = rng.randrange(*span) % max(1, len(data)), rng.choice((1, 2, 8, 64))
        match rng.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[max(0, at - size) : at]
            case 3 | 4 | 5:
                nasty = rng.choice(_NASTY)
                data[at : at + len(nasty)] = nasty
            case 6 | 7:
                data[at : at + 1] = rng.choice(b"0123456789").to_bytes()
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data)


def maker(kind):
    """A function from a random generator to a damaged file, and the folder of its tokenizer."""
    if kind in FOLDERS:
        return folder_maker(kind, SAVED.joinpath(*FOLDERS[kind]).read_bytes()), None
    if kind in GGUF:
        data = (DATA / "gguf" / kind / "model.gguf").read_bytes()
        keys = data.index(b"tokenizer.ggml.tokens") + 50, data.index(b"bos_token_id")
        spans = [(0, keys[0]), keys, (keys[1], keys[1] + 1000)]  # the vocabulary lies between
        return lambda rng: mutated(data, rng, rng.choice(spans)), None
    if kind == "download":
        with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(saved_path("trainer-checkpoints").rglob("*.*")):
                archive.write(path, path.relative_to(SAVED))
        return lambda rng: mutated(out.getvalue(), rng, (-1500, 200)), None
    if kind == "bpe":
        data = (DATA / "rugpt2-fp16/vocab.bpe").read_bytes()
        return lambda rng: mutated(data, rng, (0, len(data))), None
    if kind == "legacy":
        data = next((DATA / "megatron-v0-release").rglob("*.pt")).read_bytes()
        return lambda rng: mutated(data, rng, (0, 5000)), "megatron-v0-release"
    if kind == "safetensors":
        data = save(
            {k: v.clone() for k, v in load(DATA / "lightning/last.ckpt")["state_dict"].items()}
        )
        return lambda rng: mutated(data, rng, (0, 3000)), "lightning"
    if kind.startswith("tar"):
        data, pack = nemo_bytes("megatron-v3"), gzip.compress if kind == "tar.gz" else bytes
        headers = [found.start() - 257 for found in re.finditer(b"ustar", data)]

        def damaged(rng):
            at = rng.choice(headers)
            if kind == "tar.gz" and rng.random() < 0.3:
                return mutated(pack(data), rng, (0, len(data)))
            broken = bytearray(mutated(data, rng, (at, at + 900)))
            if len(broken) > at + 512:  # a right checksum lets the damage in
                broken[at + 148 : at + 156] = b" " * 8
                broken[at + 148 : at + 156] = b"%06o\0 " % sum(broken[at : at + 512])
            return pack(bytes(broken))

        return damaged, "megatron-v3"
    data = next((DATA / "megatron-v3-bf16").rglob("*.pt")).read_bytes()
    if kind == "zip":
        return lambda rng: mutated(data, rng, (-2500, 100)), "megatron-v3-bf16"
    return lambda rng: repacked(data, rng), "megatron-v3-bf16"


def repacked(data, rng):
    """So that the damage is inside the pickle, under a right CRC."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            entry = old.read(name)
            new.writestr(
                name, mutated(entry, rng, (0, len(entry))) if name.endswith(".pkl") else entry
            )
    return out.getvalue()


def folder_maker(kind, data):
    if kind == "module":
        return lambda rng: repacked(data, rng)
    if kind != "tensorflow":
        return lambda rng: mutated(data, rng, (0, 2500 if kind == "adapter" else len(data)))
    end = next(
        n for n in range(len(data)) if data[n : n + 4] == checksum(data[:n]).to_bytes(4, "little")
    )

    def damaged(rng):  # a right checksum on the first block lets the damage in
        block = mutated(data[:end], rng, (0, end)).ljust(end, b"\0")[:end]
        whole = block + checksum(block).to_bytes(4, "little") + data[end + 4 :]
        return mutated(whole, rng, (end, len(data))) if rng.random() < 0.2 else whole

    return damaged


def attempt(kind, path, tokenizer):
    try:
        if kind == "bpe":
            vocabulary = YouTokenToMe(path, 384, megatron=True)
            vocabulary.decode(vocabulary.encode("На старом маяке жил кот."))
        else:
            opened = open_model(path, tokenizer and DATA / tokenizer, 4)
            vocabulary = opened.vocabulary.tokenizer
            vocabulary.decode([*vocabulary.encode("the miller"), *range(min(vocabulary.size, 300))])
            with file_faults():
                for weight in opened.checkpoint.weights.values():
                    assert weight.read().shape == weight.shape
    except ModelError as error:
        assert len(str(error)) < 2000
        return "refused"
    return "opened"


def fuzz(kind, seeds, folder):
    """`folder` is empty, and is where temporary files go."""
    (make, tokenizer), outcomes, path = maker(kind), Counter(), folder / "damaged"
    file = opened = path
    if kind in FOLDERS:
        name, inside = FOLDERS[kind]
        file, opened = shutil.copytree(SAVED / name, path) / inside, saved_path(name, path)
    tracemalloc.start()
    try:
        for seed in seeds:
            file.write_bytes(make(random.Random(seed)))
            tracemalloc.reset_peak()
            began, held = time.process_time(), tracemalloc.get_traced_memory()[0]
            try:
                outcomes[attempt(kind, opened, tokenizer)] += 1
                assert tracemalloc.get_traced_memory()[1] - held < MAX_BYTES
            except Exception as error:
                error.add_note(f"{kind}, seed {seed}")
                raise
            outcomes["slow"] += time.process_time() - began > MAX_SECONDS
    finally:
        tracemalloc.stop()
    gc.collect()
    assert list(folder.iterdir()) == [path]
    return +outcomes


if __name__ == "__main__":
    logging.disable()
    end = time.monotonic() + float(sys.argv[2])
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        seeds = (seed for seed, _ in enumerate(iter(lambda: time.monotonic() < end, False), 1000))
        print(sys.argv[1], dict(fuzz(sys.argv[1], seeds, Path(tempfile.tempdir))))
