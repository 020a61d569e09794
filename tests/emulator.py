"""A `Card` that runs the real CUDA source on the CPU, through `emulate.h` and a C++ compiler."""

import ctypes
import math
import platform
import random
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from model.backends.cuda.card import packed
from tests.support import unavailable

FAULTS = (None, "stuck at a barrier", "a misaligned access", "past shared memory", "a bad launch")
GUARD = 256  # bytes of 0xff, which is NaN in every floating-point type
HEADER = Path(__file__).with_name("emulate.h")


@cache
def built(text):
    if sys.platform != "linux" or not shutil.which("g++"):
        unavailable("g++ on Linux, for the emulator,")
    kernels = re.findall(r"(?m)^KERNEL\((.+?)\) (\w+)\(", text)
    exports = "".join(f"\nEXPORT({name}, {threads})" for threads, name in kernels)
    flags = ["-std=c++17", "-O1", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fno-gnu-unique"]
    flags += ["-mf16c"] * (platform.machine() == "x86_64")
    with tempfile.TemporaryDirectory() as scratch:
        code, library = f"{scratch}/kernels.o", f"{scratch}/kernels.so"
        command = [
            "g++",
            *flags,
            "-fsanitize=alignment",
            "-fPIC",
            "-include",
            HEADER,
            "-c",
            "-xc++",
        ]
        subprocess.run([*command, "-", "-o", code], input=(text + exports).encode(), check=True)
        subprocess.run(["g++", "-shared", "-Wl,-Bsymbolic", code, "-o", library], check=True)
        return ctypes.CDLL(library)


class Emulator:
    device, processors = torch.device("cpu"), 48

    def __init__(self, seed=0, change=None):
        """`change` is a text of the source and what replaces it. The seed makes up the timings."""
        self.identity, self.launched = f"emulator {seed}", []
        self._change, self._random, self._recording = change, random.Random(seed), None
        self._guarded = weakref.WeakValueDictionary()  # by address
        self._launches = {}

    def active(self):
        return nullcontext()

    def compile(self, sources):
        """Left until they run."""

    def kernel(self, source, name):
        def launch(blocks, threads, *arguments, shared=0):
            self._queue(partial(self._run, source, name, blocks, threads, shared, arguments))

        return launch

    def _queue(self, work):
        work() if self._recording is None else self._recording.append(work)

    def _run(self, source, name, blocks, threads, shared, arguments):
        if (source, name) not in self._launches:
            text = source.text().replace(*self._change or ("", ""))
            self._launches[source, name] = getattr(built(text), f"launch_{name}")
        self.launched.append(name)
        backwards = self._random.getrandbits(1)
        given = packed(arguments), len(arguments)
        fault = self._launches[source, name](blocks, threads, shared, *given, backwards)
        assert not fault, f"{name}: {FAULTS[fault]}"
        for tensor in filter(torch.is_tensor, arguments):
            self._check_guards(self._guarded.get(tensor.untyped_storage().data_ptr()))

    def _check_guards(self, raw):
        if raw is not None:
            assert raw[:GUARD].min() == raw[-GUARD:].min() == 0xFF, "written outside a buffer"

    def check_all_guards(self):
        for raw in list(self._guarded.values()):
            self._check_guards(raw)

    def empty(self, *shape, dtype=torch.float32):
        size = math.prod(shape) * dtype.itemsize
        raw = np.full(size + 2 * GUARD, 0xFF, np.uint8)
        whole = torch.from_numpy(raw[:])  # which keeps `raw` alive
        self._guarded[whole.data_ptr()] = raw
        return whole[GUARD : GUARD + size].view(dtype).view(shape)

    def on_host(self, *shape, dtype=torch.float32):
        return self.empty(*shape, dtype=dtype).zero_()

    def adopt(self, network):
        """Puts guards around its weights too."""
        for tensor in (*network.parameters(), *network.buffers()):
            tensor.data = self.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)
        return network

    def multiply(self, x, matrix, out):
        assert x.dtype == matrix.dtype and out.dtype == torch.float32
        self._queue(lambda: out.copy_(x.float() @ matrix.float().T))

    def recorder(self):
        return self._record

    def _record(self, step):
        """Like a CUDA graph: the same launches on the same buffers, with Python's state frozen in."""
        self._recording = recorded = []
        try:
            output = step()
        finally:
            self._recording = None

        def replay():
            for work in recorded:
                work()
            self.check_all_guards()
            return output

        return replay

    def mark(self):
        return lambda: None

    def seconds(self, work):
        self._record(work)
        return self._random.random()
