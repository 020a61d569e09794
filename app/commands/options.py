"""Parses the command line into a command, its arguments and its settings."""

import argparse
from pathlib import Path
from typing import NoReturn

from app import files
from app.commands import flags, old_flags, old_training_flags, program
from model import ModelError, lorebook, report
from model.errors import SettingError
from model.files.paths import as_path
from model.load_options import DEFAULT_MODEL
from model.settings import TEXT_LISTS, Settings, parse_settings
from model.training.options import flag

COMMANDS = {
    "generate": "continue a text, or each prompt of a file",
    "chat": "talk to a chat model",
    "finetune": "train a model on your texts",
    "compare": "report what a fine-tuned model has learned, forgotten and copied",
    "data": "show what training would read from your files",
    "inspect": "describe a checkpoint without loading it",
    "convert": "write a model as a GGUF file for Ollama and llama.cpp, or a Hugging Face folder",
    "perplexity": "measure how well a model predicts your text files",
    "doctor": "check this computer, and say how to fix what is wrong",
}
_TEXT_FLAGS = (
    "--prompt",
    "--memory",
    "--authors-note",
    "--sample-prompt",
    "--speaker",
    "--regex",
    "--system",
    *map(flag, TEXT_LISTS),
)
_OPERANDS = {None: " | COMMAND [options]", "perplexity": " FILE...", "data": " PATH..."}
_EPILOG = (
    "If torch does not load, run `{} doctor`.\n"
    "On Windows the usual cause is a missing Visual C++ runtime."
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ModelError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def build_parser(command: str | None) -> Parser:
    listing = "\n".join(f"  {name:12}{meaning}" for name, meaning in COMMANDS.items())
    parser = Parser(
        prog=f"{program()} {command or ''}".strip(),
        usage="%(prog)s [options]" + _OPERANDS.get(command, ""),
        description=COMMANDS[command]
        if command
        else f"With no command, Solotron serves the web UI and the API.\n\ncommands:\n{listing}",
        epilog=_EPILOG.format(program()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    flags.add_to(parser, command)
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    command = arguments[0] if arguments and arguments[0] in COMMANDS else None
    rest, joined = iter(arguments[bool(command) :]), []
    for word in rest:  # Russian dialogue begins with a dash, which argparse takes for a flag
        value = next(rest, None) if word in _TEXT_FLAGS else None
        joined.append(word if value is None else f"{word}={value}")
    if command == "finetune":
        joined = old_training_flags.with_known_precision(joined)
    args = build_parser(command).parse_args(joined)
    args.command = command
    if command == "data":
        return args
    models = list(dict.fromkeys(given := args.model or []))
    args.model = args.model[-1] if models else None
    if len(models) > 1 and command not in ("perplexity", "compare"):
        report.notice(f"--model is given more than once; the last counts: {args.model}")
    if command == "compare":  # a model may be compared with itself at another strength
        args.models = given
        return args
    if command == "generate":
        old_flags.translate(args)
    elif command == "finetune":
        old_training_flags.translate(args)
        return args
    args.model = DEFAULT_MODEL if args.model is None else args.model
    args.models = models or [args.model]
    return args


def _text_in(path: Path, name: str) -> str:
    if not (text := files.read_file(path)).strip():
        raise SettingError(f"{path} is empty. Give another file as {flag(name)}.", name)
    return text


def settings_of(args: argparse.Namespace) -> Settings:
    values = {name: value for name in flags.SAMPLING if (value := getattr(args, name)) is not None}
    for name in values.keys() & TEXT_LISTS:
        values[name] = [text.replace("\\n", "\n") for text in values[name]]
    for name in values.keys() & flags.FROM_FILES:
        values[name] = _text_in(as_path(values[name]), name)
    if values.get("dry_sequence_breakers") in ([""], ["none"]):  # the latter is llama.cpp's word
        values["dry_sequence_breakers"] = []
    try:
        settings = parse_settings(values, args.defaults)
    except SettingError as error:
        raise SettingError(f"{error} Change {flag(str(error.setting))}.", error.setting) from None
    if notice := lorebook.parse(settings.world_info).notice:
        report.notice(notice)
    return settings
