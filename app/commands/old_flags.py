"""The flags of ruGPT2's and ru-gpts' generation scripts, accepted but kept out of the help."""

import argparse
from pathlib import Path
from typing import Any

from model import ModelError

_RENAMED = {
    "--load": "model",
    "--model_name_or_path": "model",
    "--tokenizer-path": "tokenizer",
    "--out-seq-length": "max_new_tokens",
    "--length": "max_new_tokens",
    "--k": "top_k",
    "--p": "top_p",
    "--num_return_sequences": "num_samples",
}
_FILES = ("--sample-input-file", "--sample-output-file", "--genfile")
# These flags repeat what the checkpoint says, or matter only to training or to a process group.
_IGNORED_VALUES = """
    --model-parallel-size --num-layers --hidden-size --intermediate-size --vocab-size
    --max-position-embeddings --make-vocab-size-divisible-by --seq-length --layernorm-epsilon
    --tokenizer-type --tokenizer-model-type --cache-dir --batch-size --log-interval
    --attention-dropout --hidden-dropout --checkpoint-num-layers --distributed-backend --local_rank
    --loss-scale --model_type --padding_text --xlm_language --deepspeed_config
""".split()  # noqa: SIM905
_IGNORED_SWITCHES = """
    --recompute --checkpoint-activations --no-load-optim --no-load-rng --finetune --deepspeed
    --fp32-embedding --fp32-layernorm --fp32-tokentypes --fp32-allreduce
""".split()  # noqa: SIM905
# An old command line keeps its old meaning: none of our filters or penalties, and its own length.
_UNFILTERED: dict[str, float] = {"temperature": 1, "top_k": 0, "no_repeat_ngram_size": 0}
_OLD_DEFAULTS = {
    "--load": _UNFILTERED | {"top_p": 0, "max_new_tokens": 512},
    "--model_name_or_path": _UNFILTERED | {"top_p": 0.9, "max_new_tokens": 20},
}


def add_to(parser: argparse.ArgumentParser) -> None:
    for flag in (*_RENAMED, *_FILES, "--stop_token", *_IGNORED_VALUES):
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    for flag in ("--fp16", "--no_cuda", *_IGNORED_SWITCHES):
        parser.add_argument(flag, dest=flag, action="store_true", help=argparse.SUPPRESS)


def rename(values: dict[str, Any], flag: str, name: str) -> None:
    """Moves the value of an old flag to its new name."""
    if values[name] not in (None, values[flag]):
        raise ModelError(f"{flag} is the old name of --{name.replace('_', '-')}. Give one.")
    values[name] = values[flag]


def translate(args: argparse.Namespace) -> None:
    values = vars(args)
    for flag, name in _RENAMED.items():
        if values[flag] is not None:
            rename(values, flag, name)
    args.defaults = next((old for flag, old in _OLD_DEFAULTS.items() if values[flag]), {})
    if values["--fp16"] and args.precision == "auto":
        args.precision = "fp16"
    if values["--no_cuda"]:
        args.device = "cpu"
    if values["--stop_token"]:
        args.stop = [*(args.stop or []), values["--stop_token"]]

    prompts, results, genfile = (values[flag] for flag in _FILES)
    conditional = args.num_samples == "0"  # the old way to say "one sample of each prompt"
    if conditional and any(values[flag] for flag in ("--load", *_FILES)):
        args.num_samples = None
    args.genfile = bool(genfile) and not conditional
    args.echo = False
    if args.genfile:
        args.output_file, args.json = Path(genfile), True
        if args.prompt is args.prompt_file is args.input_file is None:
            args.prompt = ""
    elif prompts:
        args.input_file, args.echo = Path(prompts), True
        args.output_file = args.output_file or Path(results or f"{prompts}.out")
