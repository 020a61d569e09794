"""Dispatch, exit codes, and the short commands."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import model
from app import console, facts, files
from app.commands import doctor, finetune, generate, options
from model import ModelError, report
from model.files.hub_cache import cached_folder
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
            return model.load(
                name,
                args.tokenizer,
                args.num_attention_heads,
                args.device,
                args.precision,
                args.base,
                args.backend,
            )


def _print_json(value: dict[str, Any]) -> None:
    console.show(json.dumps(value, ensure_ascii=False) + "\n")


def _inspect(args: argparse.Namespace) -> int:
    _need_torch()
    from model.loading.inspection import inspect

    found = inspect(args.model, args.tokenizer, args.num_attention_heads, args.base)
    if args.json:
        _print_json(found)
    else:
        console.show(facts.aligned(facts.table(found)))
    return 0


@windows.staying_awake()
def _convert(args: argparse.Namespace) -> int:
    _need_torch()
    from model.loading.export import convert

    done = convert(
        args.model, args.output, args.tokenizer, args.num_attention_heads, args.precision, args.base
    )
    heads = f" with {done.config.heads} heads ({done.heads_from})" if done.config.heads else ""
    console.tell(f"Wrote {args.output}{heads}.")
    return 0


@windows.staying_awake()
def _perplexity(args: argparse.Namespace) -> int:
    texts = [files.read_documents(path, args.encoding, args.text_column) for path in args.files]
    for name in args.models:
        _score_files(_load(name, args), texts, args)
        if name != args.models[-1]:  # gc.freeze() holds this model; the next needs its memory
            gc.unfreeze()
            gc.collect()
    return 0


def _score_files(loaded: "Model", texts: list[list[str]], args: argparse.Namespace) -> None:
    from model.generation.scoring import Score

    console.tell(facts.headline(loaded.facts))

    def is_long_enough(text: str) -> bool:
        return len(loaded.encode(text[:1000])) > 1 or len(loaded.encode(text)) > 1

    def together(scores: list[Score]) -> Score:
        total, tokens = sum(s.loss * s.tokens for s in scores), sum(s.tokens for s in scores)
        return Score.of(total, tokens, scores[0].stride, sum(s.bytes for s in scores))

    texts = [list(filter(is_long_enough, of_a_file)) for of_a_file in texts]
    for path, of_a_file in zip(args.files, texts):
        if not of_a_file:
            raise ModelError(f"{path} is too short to score. Give two tokens or more.")

    def show(name: str | None, score: Score) -> None:
        which = loaded.facts["model"]
        if args.json:
            about = {"context": loaded.context, "model": which, "version": 1}
            _print_json({"file": name, **vars(score), **about})
        else:
            console.show(f"{which}, " if len(args.models) > 1 else "")
            console.show(
                f"{name or 'All files'}: loss {score.loss:.5f}, perplexity {score.perplexity:.3f} "
                f"({score.tokens} tokens; window {loaded.context}, stride {score.stride}), "
                f"{score.bits_per_byte:.4f} bits per byte\n"
            )

    scores = []
    for path, of_a_file in zip(args.files, texts):
        each = [loaded.score(text, args.stride) for text in of_a_file]
        scores.append(together(each) if each[1:] else each[0])
        show(str(path), scores[-1])
    if len(scores) > 1:
        show(None, together(scores))


def _finetune(args: argparse.Namespace) -> int:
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
        _print_json(found)
    else:
        console.show(facts.aligned(doctor.table(found)))
    return 0


def _serve(args: argparse.Namespace) -> int:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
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
    "doctor": _doctor,
}
