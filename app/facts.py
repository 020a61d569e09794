"""A checkpoint's description, worded for people."""

from typing import Any

from model.hub_names import by_id, with_ids
from mpu_compat.messages import Message


def size(count: float) -> str:
    if count >= 2**30:
        return Message("{:.1f} GiB", count / 2**30)
    if count >= 2**20:
        return Message("{:.0f} MiB", count / 2**20)
    return Message("{:.0f} KiB", count / 2**10)


def _running(facts: dict[str, Any]) -> str:
    device, precision, backend = (facts["running"][k] for k in ("device", "precision", "backend"))
    return Message("{}, {} weights, {}", device, precision, backend)


def headline(facts: dict[str, Any]) -> str:
    heads = f", {facts['heads']} heads ({facts['heads_from']})" if facts["heads"] else ""
    shape = f"{facts['layers']} layers by {facts['width']}{heads}"
    first_line = f"{facts['layout']}: {shape}; on {_running(facts)}."
    return f"{first_line}\nTokenizer: {by_id(facts['tokenizer']['path'])}"


def table(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Model", facts["model"])]
    if "running" in facts:
        rows.append(("Running on", _running(facts)))
    if "layout" in facts:
        weights = facts["memory"]
        memory = Message(
            "{} in fp32, {} in fp16, {} in int8, {} in int4; up to {} more for each sample",
            size(weights["fp32"]),
            size(weights["fp16"]),
            size(weights["int8"]),
            size(weights["int4"]),
            size(facts["cache_per_sample"]),
        )
        rows += [
            ("Layout", facts["layout"]),
            ("Layers", str(facts["layers"])),
            ("Width", str(facts["width"])),
            ("Heads", Message("{} ({})", facts["heads"] or "-", facts["heads_from"])),
            ("Context", str(facts["context"])),
            ("Embedding rows", str(facts["embedding_rows"])),
            ("Parameters", Message("{:,}", facts["parameters"])),
            (
                "Shards",
                Message(
                    "{} tensor by {} pipeline", facts["tensor_shards"], facts["pipeline_stages"]
                ),
            ),
            ("Precision", facts["precision"]),
            ("Memory", memory),
        ]
    if tokenizer := facts.get("tokenizer"):
        ends = ", ".join(map(str, tokenizer["end_ids"])) or Message("none")
        name, count, path = (tokenizer[key] for key in ("name", "size", "path"))
        rows.append(("Tokenizer", Message("{}; {} tokens; end: {}\n{}", name, count, ends, path)))
    imports = (
        f"{i['name']}{' (foreign, ignored)' if i['ignored'] else ''}" for i in facts["imports"]
    )
    rows += [
        ("Container", facts["container"]),
        ("Files", "\n".join(facts["files"])),
        ("Pickle imports", "\n".join(imports) or Message("none")),
    ]
    rows += [("Note", with_ids(note)) for note in facts.get("notes", [])]
    return rows + [("Cannot run", problem) for problem in facts["problems"]]


def aligned(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows) + 2
    indent = "\n" + " " * width
    return "".join(label.ljust(width) + text.replace("\n", indent) + "\n" for label, text in rows)
