"""Each command's flags. They are derived from `Settings` and `Options` where those define them."""

import argparse
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from app.commands import old_flags, old_training_flags
from model.files.paths import as_path
from model.load_options import BACKENDS, DEFAULT_MODEL, PRECISIONS
from model.settings import CHAT_DEFAULTS, TEXT_LISTS, Settings
from model.training.options import Options, flag

SAMPLING = [name for name in Settings.model_fields if name != "logit_bias"]  # that takes token ids
READING = ("speaker", "as_is", "line_by_line", "text_column", "encoding")  # options for data
FROM_FILES = ("json_schema", "grammar", "world_info")
_METAVARS = {
    **dict.fromkeys(("data", "eval_data"), "PATH"),
    **dict.fromkeys(("text_column", "encoding", "preset", "speaker"), "NAME"),
    **dict.fromkeys(FROM_FILES, "FILE"),
    "regex": "PATTERN",
    **dict.fromkeys(("special_tokens", "sample_prompt", "memory", "authors_note"), "TEXT"),
}
_FOR_MOST_RUNS = ("data", "speaker", "epochs")


def number(text: str) -> float:
    """Takes a decimal comma too. argparse shows this function's name in its error."""
    return float(text.replace(",", "."))


def _model_flag(group: Any, command: str | None) -> None:
    group.add_argument(
        "--model",
        action="append",
        metavar="PATH_OR_HUB_ID",
        help="the fine-tuned model; to compare two models, give this twice, the base first"
        if command == "compare"
        else f"a path, a Hugging Face id or ollama:NAME (default: {DEFAULT_MODEL})",
    )


def _loading_flags(group: Any, command: str | None) -> None:
    add = group.add_argument
    add("--base", metavar="PATH_OR_HUB_ID", help="a LoRA adapter's base model, if it has moved")
    if command not in ("inspect", "doctor"):
        meaning = "how strongly a LoRA acts: 0 gives its base model (default: 1, as trained)"
        add("--adapter-strength", type=number, default=1, metavar="X", help=meaning)
    meaning = "the vocabulary, if it is not in the model's folder or a folder above it"
    add("--tokenizer", metavar="PATH_OR_HUB_ID", help=meaning)
    meaning = "needed only if Solotron says that it cannot work out the number"
    add("--num-attention-heads", type=int, metavar="N", help=meaning)
    meaning = "cpu, cuda (the GPU) or cuda:N (default: auto, the GPU if it works)"
    add("--device", default="auto", help=meaning)
    saving = "make the smallest file" if command == "convert" else "need the least VRAM or RAM"
    meaning = f"the weights' number format; int8 and int4 {saving}"
    add("--precision", default="auto", choices=PRECISIONS, help=meaning)
    if command in (None, "generate", "chat", "perplexity", "compare"):
        add(
            "--backend",
            default="auto",
            choices=BACKENDS,
            help="run on Solotron's fast kernels or on plain torch (default: auto, the kernels "
            "if they work)",
        )


def _sampling_flags(parser: argparse.ArgumentParser, defaults: Mapping[str, Any] = {}) -> None:
    add = parser.add_argument_group("sampling").add_argument
    for name in SAMPLING:
        field = Settings.model_fields[name]
        options: dict[str, Any] = {"dest": name, "default": None}
        meaning = re.sub("^[A-Z](?![A-Z])", lambda first: first[0].lower(), field.description or "")
        if name in ("whole_sentences", "spare_words"):  # may default to on, so need a --no- form
            options["action"] = argparse.BooleanOptionalAction
        elif field.annotation is bool:
            options["action"] = "store_true"
        elif name in TEXT_LISTS:
            options |= {"action": "append", "metavar": "TEXT"}
            meaning += r"; \n is a line break; may be repeated"
        else:
            options["metavar"] = _METAVARS.get(name, "X" if field.annotation is float else "N")
            if field.default not in (None, ""):
                meaning += f" (default: {defaults.get(name, field.default)})"
        add(flag(name), help=meaning, **options)
        if "_" in name:
            add(f"--{name}", help=argparse.SUPPRESS, **options)


def _words_for(annotation: Any) -> list[str]:
    """Returns the values that a Literal annotation allows, or an empty list for other types."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for part in get_args(annotation) for word in _words_for(part)]


def _option_flag(parser: argparse.ArgumentParser, group: Any, name: str) -> None:
    field = Options.model_fields[name]
    options: dict[str, Any] = {"dest": name, "default": None}
    meaning = field.description or ""
    if field.annotation is bool:
        options["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
    elif words := _words_for(field.annotation):
        options["choices"] = words
    else:
        number = "X" if field.annotation in (float, float | None) else "N"
        options["metavar"] = _METAVARS.get(name, number)
    if field.default == ():
        options |= {"action": "extend", "nargs": "+"}
    elif field.default is not None and field.annotation is not bool:
        meaning += f" (default: {field.default})"
    group.add_argument(flag(name), help=meaning, **options)
    if "_" in name:
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)


def _training_flags(parser: argparse.ArgumentParser) -> None:
    first = parser.add_argument_group("what most people need (Solotron chooses the rest)")
    _model_flag(first, "finetune")
    _option_flag(parser, first, "data")
    add = first.add_argument
    add("--output", type=as_path, metavar="DIR", help="a new folder for the result")
    add("--resume", action="store_true", help="continue the stopped run in that folder")
    add("--overwrite", action="store_true", help="replace the run in that folder")
    for name in _FOR_MOST_RUNS[1:]:
        _option_flag(parser, first, name)
    groups: dict[str, Any] = {}
    for name, field in Options.model_fields.items():
        if name in _FOR_MOST_RUNS or not isinstance(field.json_schema_extra, dict):
            continue  # listed above, or a flag for loading
        title = str(field.json_schema_extra["group"])
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        _option_flag(parser, groups[title], name)
    _loading_flags(parser.add_argument_group("loading the model"), "finetune")
    old_training_flags.add_to(parser)
    # A resumed run has its own values for these.
    parser.set_defaults(device=None, precision=None, adapter_strength=None)


def _encoding_flag(group: Any) -> None:
    meaning = Options.model_fields["encoding"].description
    group.add_argument("--encoding", metavar="NAME", help=meaning)


def _server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--host",
        default=os.getenv("SOLOTRON_HOST", "127.0.0.1"),
        help="the address to listen on; to let other computers in, set a key too",
    )
    add("--port", type=int, help="the port to listen on (default: 7860, or the next free one)")
    add("--no-browser", action="store_true", help="do not open the page in a browser")
    add(
        "--api-key",
        metavar="KEY",
        default=os.getenv("SOLOTRON_API_KEY"),
        help="the key that clients must send; you can also set SOLOTRON_API_KEY",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="URL",
        help="let the pages of this site use the API; may be repeated",
    )


def _generate_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    group = parser.add_argument_group("input (without these, it reads piped text or asks you)")
    group.add_argument("--prompt", metavar="TEXT", help="the text to continue")
    group.add_argument(
        "--prompt-file", type=as_path, metavar="FILE", help="a text file to continue"
    )
    group.add_argument(
        "--input-file",
        type=as_path,
        metavar="FILE",
        help="a text file with a prompt on each line, or a table of prompts",
    )
    group.add_argument(
        "--prompt-column",
        metavar="NAME",
        help="the table's column of prompts, if it is not called prompt or text",
    )
    _encoding_flag(group)
    _sampling_flags(parser)
    add(
        "--output-file",
        type=as_path,
        metavar="FILE",
        help="save the results as .txt, .jsonl, .csv, .tsv or .xlsx",
    )
    add("--overwrite", action="store_true", help="replace an existing output file")
    add("--resume", action="store_true", help="finish the output file of an interrupted run")
    old_flags.add_to(parser)


def _chat_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="the system message: standing instructions for the model")
    add("--prompt", metavar="TEXT", help="reply to this one message, then exit")
    add("--resume", action="store_true", help="continue the latest saved chat")
    _encoding_flag(parser)
    _sampling_flags(parser, CHAT_DEFAULTS)
    parser.set_defaults(defaults=CHAT_DEFAULTS)


def _convert_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--output",
        type=as_path,
        required=True,
        metavar="PATH",
        help="a new file whose name ends in .gguf, or a new or empty folder",
    )


def _perplexity_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", type=as_path, nargs="+", metavar="FILE", help="texts, books, data sets or chats")
    add(
        "--stride",
        type=int,
        metavar="N",
        help="tokens from one scored window to the next (default: half the context)",
    )
    add(
        "--text-column",
        action="append",
        default=[],
        metavar="NAME",
        help="the table's column of texts",
    )
    _encoding_flag(parser)


def _data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="PATH", help=Options.model_fields["data"].description)
    add(
        "--output", type=as_path, metavar="FILE", help="save the prepared texts in this .jsonl file"
    )
    add("--overwrite", action="store_true", help="replace that file")
    for name in READING:
        _option_flag(parser, parser, name)


def _compare_flags(parser: argparse.ArgumentParser) -> None:
    meanings = {
        "--data": "the texts that it was trained on; not needed for a training run's folder",
        "--eval-data": "texts of the same kind that it was not trained on",
    }
    for name, meaning in meanings.items():
        parser.add_argument(name, action="extend", nargs="+", metavar="PATH", help=meaning)
    for name in READING:
        _option_flag(parser, parser, name)


_OWN_FLAGS = {
    None: _server_flags,
    "generate": _generate_flags,
    "chat": _chat_flags,
    "finetune": _training_flags,
    "compare": _compare_flags,
    "data": _data_flags,
    "convert": _convert_flags,
    "perplexity": _perplexity_flags,
}


def add_to(parser: argparse.ArgumentParser, command: str | None) -> None:
    if command not in ("data", "finetune"):
        group = parser.add_argument_group("model")
        _model_flag(group, command)
        _loading_flags(group, command)
    if command in _OWN_FLAGS:
        _OWN_FLAGS[command](parser)
    if command not in (None, "convert"):
        parser.add_argument(
            "--json", action="store_true", help="print JSON, one object on each line"
        )
