"""The flags of ru-gpts' `pretrain_transformers.py` and RWKV-v4neo's `train.py`, kept out of the
help. An old command line keeps its old defaults."""

import argparse
from typing import Any

from app.commands import program
from app.commands.old_flags import rename
from model import ModelError, report
from model.files.paths import as_path

Values = dict[str, Any]
_RU_GPTS = {
    "--model_name_or_path": "model",
    "--tokenizer_name": "tokenizer",
    "--train_data_file": "data",
    "--eval_data_file": "eval_data",
    "--train_file": "data",  # run_clm.py's, which ru-gpts' notebook uses
    "--validation_file": "eval_data",
    "--output_dir": "output",
    "--num_train_epochs": "epochs",
    "--logging_steps": "log_every",
    "--save_steps": "save_every",
    "--save_total_limit": "keep_checkpoints",
}
_RU_GPTS_DEFAULTS = {
    "method": "full",
    "learning_rate": 5e-5,
    "schedule": "linear",
    "warmup_steps": 0,
    "dropout": 0.1,  # the models' configs have it
    "seed": 42,
}
_RWKV = {
    "--load_model": "model",
    "--proj_dir": "output",
    "--data_file": "data",
    "--random_seed": "seed",
    "--ctx_len": "block_size",
    "--n_layer": "layers",
    "--n_embd": "width",
    "--dim_ffn": "inner_width",
    "--lr_init": "learning_rate",
    "--lr_final": "final_learning_rate",
    "--beta1": "adam_beta1",
    "--beta2": "adam_beta2",
    "--adam_eps": "adam_epsilon",
    "--gradient_clip_val": "max_grad_norm",
}
_RWKV_DEFAULTS = {
    "method": "full",
    "block_size": 1024,
    "learning_rate": 6e-4,
    "final_learning_rate": 1e-5,
    "schedule": "exponential",
    "warmup_steps": 0,
    "adam_beta2": 0.99,
    "weight_decay": 0,
}
_COUNTS = """
    --per_gpu_train_batch_size --per_device_train_batch_size --gradient_accumulation_steps
    --micro_bsz --accumulate_grad_batches --epoch_steps --epoch_count --epoch_save --epoch_begin
    --grad_cp --dim_att --pre_ffn --head_qk --tiny_att_dim --my_pos_emb
""".split()  # noqa: SIM905
_VARIANTS = ("--pre_ffn", "--head_qk", "--tiny_att_dim", "--my_pos_emb")
# These flags repeat what the checkpoint says, or matter only to the original frameworks.
_IGNORED_VALUES = """
    --model_type --config_name --cache_dir --mlm_probability --per_gpu_eval_batch_size
    --per_device_eval_batch_size --fp16_opt_level --local_rank --server_ip --server_port
    --dataset_config_name --wandb --strategy --devices --num_nodes --ds_bucket_mb --layerwise_lr
""".split()  # noqa: SIM905
_SWITCHES = """
    --do_train --do_eval --mlm --should_continue --overwrite_output_dir --no_cuda --fp16
    --evaluate_during_training --eval_all_checkpoints --overwrite_cache
""".split()  # noqa: SIM905


def add_to(parser: argparse.ArgumentParser) -> None:
    for flag in (*_RU_GPTS, *_RWKV, "--data_type", "--accelerator", *_IGNORED_VALUES):
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    for flag in _COUNTS:
        parser.add_argument(flag, dest=flag, type=int, help=argparse.SUPPRESS)
    for flag in _SWITCHES:
        parser.add_argument(flag, dest=flag, action="store_true", help=argparse.SUPPRESS)


def with_known_precision(words: list[str]) -> list[str]:
    """Replaces RWKV-v4neo's `--precision tf32`, which Solotron lacks, with fp32."""
    before = ["", *words]
    return ["fp32" if pair == ("--precision", "tf32") else pair[1] for pair in zip(before, words)]


def translate(args: argparse.Namespace) -> None:
    values = vars(args)
    for flag, name in (_RU_GPTS | _RWKV).items():
        if values[flag] not in (None, ""):
            rename(values, flag, name)
    values["output"] = values["output"] and as_path(values["output"])
    from_rwkv = any(values[flag] is not None for flag in ("--load_model", "--data_file"))
    from_ru_gpts = any(values[flag] for flag in ("--train_data_file", "--train_file"))
    if from_rwkv or from_ru_gpts:
        for name in ("block_size", "max_steps", "warmup_steps", "seed"):
            if values[name] == "-1":  # the old scripts use -1 for "not set"
                values[name] = None
    _switches(values)
    _batches(values, 12 if from_rwkv else 4 if from_ru_gpts else None)
    if from_rwkv:
        _rwkv(values)
    elif from_ru_gpts:
        _set_defaults(values, _RU_GPTS_DEFAULTS)
        values["epochs"] = None if values["max_steps"] else values["epochs"] or 1
        if values["--evaluate_during_training"]:
            _set_defaults(values, {"eval_every": values["log_every"]})


def _set_defaults(values: Values, defaults: Values) -> None:
    values |= {name: value for name, value in defaults.items() if values[name] is None}


def _switches(values: Values) -> None:
    if values["--mlm"]:
        raise ModelError("--mlm trains a BERT, and Solotron's models continue text. Leave it out.")
    if values["--do_eval"] and not values["--do_train"]:
        raise ModelError(f"To measure a model without training it, use `{program()} perplexity`.")
    if variant := next(filter(values.get, _VARIANTS), None):
        raise ModelError(f"{variant} makes a variant of RWKV that is not supported. Set it to 0.")
    values["resume"] |= values["--should_continue"]
    values["overwrite"] |= values["--overwrite_output_dir"]
    if values["--no_cuda"] or values["--accelerator"] == "cpu":
        values["device"] = "cpu"
    if values["--fp16"]:
        _set_defaults(values, {"precision": "fp16"})
    if values["--grad_cp"]:
        values["checkpointing"] = "on"


def _batches(values: Values, usual: int | None) -> None:
    """Sets the batch size to the old micro-batch size times the gradient accumulation steps.

    Solotron chooses its own micro-batch size to fit in memory.
    """
    sizes = ("--per_gpu_train_batch_size", "--per_device_train_batch_size", "--micro_bsz")
    size = next(filter(None, map(values.get, sizes)), usual)
    passes = values["--gradient_accumulation_steps"] or values["--accumulate_grad_batches"] or 1
    if size or passes > 1:
        values["batch_size"] = values["batch_size"] or (size or 1) * passes


def _rwkv(values: Values) -> None:
    kind = values["--data_type"] or "utf-8"
    if kind not in ("utf-8", "utf-16le", "numpy"):
        raise ModelError(f"--data_type {kind} is not read. Give the texts, or their ids as .npy.")
    if values["inner_width"] == "0":
        values["inner_width"] = None
    if values["model"]:  # the checkpoint has its own sizes and vocabulary
        values |= dict.fromkeys(("layers", "width", "inner_width", "vocab_size"))
    else:
        _set_defaults(values, {"from_scratch": "rwkv", "layers": 6, "width": 512})
        values["vocab_size"] = None if values["tokenizer"] else values["vocab_size"] or 0
        if values["--dim_att"] and str(values["--dim_att"]) != str(values["width"]):
            raise ModelError("A new RWKV's attention is as wide as the rest. Leave out --dim_att.")
    if values["--epoch_begin"]:
        report.notice("--epoch_begin is not used. To continue a run, give --resume.")
    steps = values["--epoch_steps"] or 1000
    if not values["epochs"]:
        _set_defaults(values, {"max_steps": steps * (values["--epoch_count"] or 500)})
    saves = 5 if values["--epoch_save"] is None else values["--epoch_save"]
    _set_defaults(values, _RWKV_DEFAULTS | {"eval_every": steps, "save_every": steps * saves})
    if values["output"] is None:
        values["output"] = as_path("out")
