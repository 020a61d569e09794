"""python -m mpu_compat SCRIPT [ARGS...]

Run a Megatron generation script of 2019 as it is, in one process, on one GPU or on the CPU.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path


def _refusal(script: Path, arguments: list[str]) -> str | None:
    """Returns why the script should not run, or None.

    The old scripts would meet these faults late, or silently sample from random weights.
    """
    from mpu_compat.parallel import ONE_PROCESS

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--load", type=Path)
    parser.add_argument("--model-parallel-size", type=int, default=1)
    known, _ = parser.parse_known_args(arguments)
    if not script.is_file():
        return f"There is no script {script}. Give the path of generate_samples.py."
    if known.model_parallel_size > 1:
        return ONE_PROCESS
    if known.load and known.load.is_dir():
        if any(known.load.glob("*/mp_rank_01*")) or any(known.load.glob("*/mp_rank_00_001")):
            return ONE_PROCESS
        if not (known.load / "latest_checkpointed_iteration.txt").is_file():
            return (
                f"{known.load} has no latest_checkpointed_iteration.txt, so the script would write "
                "from random weights. Give the folder that has it, or use `generate --model`."
            )
    elif known.load and not known.load.exists():
        return f"There is no checkpoint {known.load}. Check the path."
    return None


def main() -> int:
    if sys.argv[1:2] in ([], ["-h"], ["--help"]):
        sys.stdout.write(f"usage: {__doc__}")
        return 0 if sys.argv[1:] else 2
    # The current folder must not shadow libraries. Only the script's own folder is added, later.
    home = str(Path(__file__).resolve().parents[1])
    sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd()) or entry == home]
    from mpu_compat.files.errors import CheckpointError
    from mpu_compat.standins import install

    install()
    script, sys.argv = Path(sys.argv[1]), sys.argv[1:]
    try:
        if refusal := _refusal(script, sys.argv[1:]):
            raise CheckpointError(refusal)
        sys.path.insert(0, str(script.resolve().parent))
        runpy.run_path(str(script), run_name="__main__")
    except CheckpointError as error:
        sys.stderr.write(f"Error: {error}\n")
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
