"""A checkpoint's description, worded for people."""

from typing import Any


def size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    return f"{count / 2**20:.0f} MiB" if count >= 2**20 else f"{count / 2**10:.0f} KiB"


def _running(facts: dict[str, Any]) -> str:
    return "{device}, {precision} weights, {backend}".format(**facts["running"])


def headline(facts: dict[str, Any]) -> str:
    heads = f", {facts['heads']} heads ({facts['heads_from']})" if facts["heads"] else ""
    shape = f"{facts['layers']} layers by {facts['width']}{heads}"
    first_line = f"{facts['layout']}: {shape}; on {_running(facts)}."
    return f"{first_line}\nTokenizer: {facts['tokenizer']['path']}"


def table(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [("Model", facts["model"])]
    if "running" in facts:
        rows.append(("Running on", _running(facts)))
    if "layout" in facts:
        memory = ", ".join(
            f"{size(facts['memory'][name])} in {name}" for name in ("fp32", "fp16", "int8", "int4")
        )
        rows += [
            ("Layout", facts["layout"]),
            ("Layers", str(facts["layers"])),
            ("Width", str(facts["width"])),
            ("Heads", f"{facts['heads'] or '-'} ({facts['heads_from']})"),
            ("Context", str(facts["context"])),
            ("Embedding rows", str(facts["embedding_rows"])),
            ("Parameters", f"{facts['parameters']:,}"),
            ("Shards", f"{facts['tensor_shards']} tensor by {facts['pipeline_stages']} pipeline"),
            ("Precision", facts["precision"]),
            ("Memory", f"{memory}; up to {size(facts['cache_per_sample'])} more for each sample"),
        ]
    if tokenizer := facts.get("tokenizer"):
        ends = ", ".join(map(str, tokenizer["end_ids"])) or "none"
        about = f"{tokenizer['name']}; {tokenizer['size']} tokens; end: {ends}"
        rows.append(("Tokenizer", f"{about}\n{tokenizer['path']}"))
    imports = (
        f"{i['name']}{' (foreign, ignored)' if i['ignored'] else ''}" for i in facts["imports"]
    )
    rows += [
        ("Container", facts["container"]),
        ("Files", "\n".join(facts["files"])),
        ("Pickle imports", "\n".join(imports) or "none"),
    ]
    rows += [("Note", note) for note in facts.get("notes", [])]
    return rows + [("Cannot run", problem) for problem in facts["problems"]]


def aligned(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows) + 2
    indent = "\n" + " " * width
    return "".join(label.ljust(width) + text.replace("\n", indent) + "\n" for label, text in rows)
