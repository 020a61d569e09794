"""Dispatch, exit codes, and the short commands."""

import argparse
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING

import model
from app import console, facts
from app.commands import doctor, generate, options
from app.model_choice import ModelChoice
from model import ModelError, report
from model.files.hub_cache import cached_folder
from model.files.whole_files import json_line
from model.machine import vram, windows
from mpu_compat.files import read_ahead

if TYPE_CHECKING:
    from model.engine import Model


class BrokenInstall(Exception):
    pass


def run(arguments: list[str]) -> int:
    console.use_utf8()
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    windows.keep_full_speed()
    reporter = console.Reporter()
    try:
        with report.listening(reporter), vram.capping():
            try:
                args = options.parse(arguments)
                return _COMMANDS[args.command](args)
            finally:
                reporter.close()
    except (ModelError, BrokenInstall) as error:
        console.tell(f"Error: {error}")
        return 2 if isinstance(error, ModelError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the pipe's reader has exited, as `head` does
        return 1


@contextmanager
def _starting() -> Iterator[None]:
    """Speeds up imports and loading, which create many objects and little garbage.

    It pauses garbage collection, and switches threads more often so that read-ahead is not starved.
    """
    interval = sys.getswitchinterval()
    sys.setswitchinterval(interval / 20)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        sys.setswitchinterval(interval)


def _need_torch() -> None:
    with _starting():
        fault = doctor.torch_import_fault()
    if fault:
        raise BrokenInstall(f"{fault.problem} To fix that, run:\n  {fault.fix}")


def _head_start(name: str, precision: str) -> AbstractContextManager[None]:
    """Reads the weights ahead while torch is imported.

    Other precisions than auto and fp32 are chosen to save memory, so they get no read-ahead.
    """
    folder = name if os.path.isdir(name) else cached_folder(name)
    file = Path(folder, "model.safetensors") if folder else Path(name)
    wanted = file.suffix == ".safetensors" and precision in ("auto", "fp32")
    return read_ahead.reading(file) if wanted and os.path.isfile(file) else nullcontext()


def _load(name: str, args: argparse.Namespace) -> "Model":
    with _head_start(name, args.precision):
        _need_torch()
        with _starting():
            return model.load(*astuple(replace(ModelChoice.from_flags(args), model=name)))


def _inspect(args: argparse.Namespace) -> int:
    _need_torch()
    from model.loading.inspection import inspect

    found = inspect(args.model, args.tokenizer, args.num_attention_heads, args.base)
    if args.json:
        console.show(json_line(found))
    else:
        console.show(facts.aligned(facts.table(found)))
    return 0


@windows.staying_awake()
def _convert(args: argparse.Namespace) -> int:
    _need_torch()
    from model.checkpoints.gguf_files import has_gguf_ending

    arguments = (
        args.model,
        args.output,
        args.tokenizer,
        args.num_attention_heads,
        args.precision,
        args.base,
        args.adapter_strength,
    )
    if has_gguf_ending(args.output.name):
        from model.loading import gguf_export

        written = gguf_export.convert(*arguments)
        console.tell(
            f"Wrote {args.output} in {written.precision}, and {written.modelfile.name} beside it. "
            "To add the model to Ollama, run:"
        )
        console.show(f"{written.command}\n")
        return 0
    from model.loading.export import convert

    done = convert(*arguments)
    heads = f" with {done.config.heads} heads ({done.heads_from})" if done.config.heads else ""
    console.tell(f"Wrote {args.output}{heads}.")
    return 0


@windows.staying_awake()
def _perplexity(args: argparse.Namespace) -> int:
    from app.commands import perplexity

    return perplexity.run(args, lambda name: _load(name, args))


@windows.staying_awake()
def _compare(args: argparse.Namespace) -> int:
    from app.commands import compare

    return compare.run(args, _need_torch)


def _finetune(args: argparse.Namespace) -> int:
    from app.commands import finetune

    return finetune.run(args, _need_torch)


def _chat(args: argparse.Namespace) -> int:
    from app.commands import chat

    return chat.run(args, lambda: _load(args.model, args))


def _data(args: argparse.Namespace) -> int:
    from app.commands import data

    return data.run(args)


def _doctor(args: argparse.Namespace) -> int:
    found = doctor.examine()
    if args.json:
        console.show(json_line(found))
    else:
        console.show(facts.aligned(doctor.table(found)))
    return 0


def _serve(args: argparse.Namespace) -> int:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    with _starting():
        from app.server import serve

    return serve(args)


_COMMANDS = {
    None: _serve,
    "generate": lambda args: generate.run(args, lambda: _load(args.model, args)),
    "chat": _chat,
    "finetune": _finetune,
    "data": _data,
    "inspect": _inspect,
    "convert": _convert,
    "perplexity": _perplexity,
    "compare": _compare,
    "doctor": _doctor,
}
