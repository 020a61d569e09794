"""python -m benchmarks.loading: time and peak memory for training checkpoints of ruGPT2's size."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import synthetic
from benchmarks.timing import heading, row

MIB = 2**20
CHILD = """
import json, sys, time, benchmarks.common, model, model.loading.assemble, model.backends.cpu.backend
began = time.perf_counter()
loaded = model.load(sys.argv[1], num_attention_heads=16, device="cpu", precision=sys.argv[2])
seconds = time.perf_counter() - began
peak = benchmarks.common.peak_resident_bytes()
print(json.dumps([seconds, peak, loaded.facts["memory"][loaded.facts["running"]["precision"]]]))
"""


def main() -> None:
    columns = (
        "Layers",
        "File, MiB",
        "Precision",
        "Weights, MiB",
        "Seconds",
        "Peak, MiB",
        "Allowed, MiB",
    )
    heading("Loading, width 1024, with optimizer state in the file", *columns)
    for layers in (6, 12, 24):
        with tempfile.TemporaryDirectory() as scratch:
            synthetic.write_rugpt2(Path(scratch), layers, optimizer=True)
            size = next(Path(scratch).rglob("*.pt")).stat().st_size
            for precision in ("auto", "fp32", "int8", "int4") if layers == 24 else ("auto",):
                output = subprocess.check_output([sys.executable, "-c", CHILD, scratch, precision])
                seconds, peak, weights = json.loads(output)
                allowed = round(1.3 * weights / MIB + 500)
                row(
                    layers,
                    size // MIB,
                    precision,
                    weights // MIB,
                    f"{seconds:.2f}",
                    peak // MIB,
                    allowed,
                )


if __name__ == "__main__":
    main()
