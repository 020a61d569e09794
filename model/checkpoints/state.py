"""Finds the language model's weights in a state dict, a trainer's checkpoint or a pickled module.

Optimizer state is left out.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from mpu_compat.files.stored import StoredTensor
from mpu_compat.files.unpickle import Foreign
from mpu_compat.messages import Message

from ..errors import ModelError
from .options import CLASS_KEY, Options, as_options, text_of
from .record import Tensors, Weight

MAX_ENTRIES = 200_000
STATE_KEYS = ("model", "module", "state_dict", "model_state_dict")
_TRAINER_STATE = re.compile(r"optim|^opt($|_)|sched|scaler|rng|random|^amp$|^loops$|^callbacks$")
_FIRST_LAYER = re.compile(r"((?:.*?\.)??)(?:h|layers|blocks)\.0\.")
_SIDE_HEAD = re.compile(
    r"(?!lm_)\w+_heads?\d*|(v|value|reward|critic|score|classifier|regressor|cls|clf|qa_outputs)\d*"
)
_EMBEDDING_OR_HEAD = re.compile(r"(wte|emb|embed_tokens|embed_in|word_embeddings|lm_head)\.weight$")
_CONFIG_CLASS = re.compile(r"(?:\w*_)?transformers\..*configuration_(\w+)\.\w+Config")


def tensors_in(value: Any) -> Tensors:
    """Returns the weights by dotted name, without the prefixes that DDP and torch.compile add."""
    tensors = {}
    for path, node in _walk(_state(value)):
        if isinstance(node, StoredTensor | Weight):
            name = re.sub(r"^(module\.)+|(?<![^.])_orig_mod\.", "", path.removesuffix("."))
            tensors[name] = node if isinstance(node, Weight) else Weight.of(node)
    return tensors


def is_bare(root: Options) -> bool:
    """Whether `root` is itself a state dict, as transformers saves one."""
    named_as_weights = any("." in key or "/" in key or key in ("weight", "scale") for key in root)
    return named_as_weights and not any(key in root for key in STATE_KEYS)


def _state(value: Any) -> Any:
    root = as_options(value)
    if "_modules" in root or is_bare(root):
        return root
    if state := next((root[key] for key in STATE_KEYS if isinstance(root.get(key), dict)), None):
        return state
    return {k: v for k, v in root.items() if isinstance(v, dict) and not _TRAINER_STATE.search(k)}


def _walk(state: Any) -> Iterator[tuple[str, Any]]:
    pending = [("", state)]
    for path, node in pending:
        if len(pending) > MAX_ENTRIES or len(path) > 1000:
            raise ModelError(
                Message("The checkpoint is over the limit of {:,} entries.", MAX_ENTRIES)
            )
        yield path, node
        children = _children(as_options(node)).items()
        pending += [(f"{path}{k[:1000]}.", v) for k, v in children if "_extra_state" not in k]


def _children(node: Options) -> Options:
    """Returns a node's children. A pickled module's are those that its `state_dict` includes."""
    if "_modules" not in node:
        return node
    unsaved = node.get("_non_persistent_buffers_set")
    if isinstance(unsaved, Foreign) and unsaved.args:  # a set, before pickle protocol 4
        unsaved = unsaved.args[0]
    children = as_options(node.get("_buffers"))
    for name in unsaved if isinstance(unsaved, list) else []:
        if isinstance(name, str):
            children.pop(name, None)
    return children | as_options(node.get("_parameters")) | as_options(node["_modules"])


def module_settings(value: Any) -> Options:
    """Returns the settings that a pickled module holds.

    They are a transformers config in the form of its `config.json`, or else the attributes that
    nanoGPT's and minGPT's layers keep.
    """
    found: Options = {}
    for _, node in _walk(_state(value)):
        attributes = node if isinstance(node, dict) and "_modules" in node else {}
        config = as_options(attributes.get("config"))
        if kind := _CONFIG_CLASS.fullmatch(text_of(config, CLASS_KEY)):
            return {"model_type": kind[1]} | _as_json(config)
        found = {k: attributes[k] for k in ("n_head", "approximate") if k in attributes} | found
    return found


def _as_json(options: Options, depth: int = 2) -> Options:
    def is_plain(value: Any) -> bool:
        items = value[:10_000] if isinstance(value, list | tuple) else [value]
        return all(isinstance(item, str | int | float | None) for item in items)

    plain = {}
    for key, value in list(options.items())[:500]:
        if depth and (inner := as_options(value)):
            plain[key] = _as_json(inner, depth - 1)
        elif is_plain(value) and not key.startswith("_"):
            plain[key] = value
    return plain


def body_prefix(tensors: Tensors) -> str:
    """Returns the backbone's prefix, which precedes the layers' names, such as `transformer.`."""
    found = Counter(match[1] for name in tensors if (match := _FIRST_LAYER.match(name)))
    return found.most_common(1)[0][0] if found else ""


def without_side_heads(tensors: Tensors, notes: list[str], base: Tensors | None = None) -> Tensors:
    """Drops value and classification heads, which generation does not use.

    They are recognised by name, and must lie outside the backbone. A head with one row per token
    may be the output layer, so it is kept, and refused later. If `tensors` is an adapter, `base` is
    its base model's weights.
    """
    body = body_prefix(tensors)
    vocab_sizes = {
        w.shape[:1] for name, w in (base or tensors).items() if _EMBEDDING_OR_HEAD.search(name)
    }
    heads = {}
    for name in tensors:
        steps = name.split(".")[:-1]
        steps = [] if body and name.startswith(body) else steps if body else steps[:1]
        if head := next(filter(_SIDE_HEAD.fullmatch, steps), None):
            heads[name] = head
    kept = {head for name, head in heads.items() if tensors[name].shape[:1] in vocab_sizes}
    if ignored := sorted(set(heads.values()) - kept):
        notes.append(
            Message("Ignoring {}: a head that is not used for generating text.", ", ".join(ignored))
        )
    return {name: weight for name, weight in tensors.items() if heads.get(name) not in ignored}


def without_wrapper(tensors: Tensors) -> Tensors:
    """Strips the prefix that wrapper modules around the language model add to every name."""
    levels = zip(*(name.split(".")[:-1] for name in tensors))
    wrapper = "".join(f"{level[0]}." for level in takewhile(lambda own: len(set(own)) == 1, levels))
    if wrapper == body_prefix(tensors):  # with no head, the shared prefix includes the backbone's
        wrapper = re.sub(r"(\bmodel\.(decoder|language_model)|[^.]*)\.$", "", wrapper)
    return {name.removeprefix(wrapper): weight for name, weight in tensors.items()}
