"""GPT-2 as transformers, OpenAI's TensorFlow code, nanoGPT and minGPT name and store it."""

import re
from dataclasses import replace

from mpu_compat.messages import Message

from ..errors import Unsupported
from ..networks.config import Activation, GPTConfig
from .checks import check_weights, count_layers, matrix_shape
from .families import standard_form
from .families.keys import ACTIVATIONS
from .families.names import GPT2, their_names
from .generation_settings import OPENAI, OPENAI_ROWS
from .options import CLASS_KEY, Options, as_options, count, epsilon, find_options, shown, text_of
from .record import HEAD, Checkpoint, StandardForm, Tensors, TextHints, Weight
from .state import body_prefix

_SWITCHES = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
_FOR_OTHER_TOOLS = ("pad_token_id", "attn_pdrop", "embd_pdrop", "resid_pdrop")
_MASKS = re.compile(r"\.attn\.(bias|masked_bias|mask)$")
_OLDER_NAMES = (
    (r"\.(g|w|gamma)$", ".weight"),
    (r"\.(b|beta)$", ".bias"),
    (r"^(lm_head\.decoder|head)\.", "lm_head."),
    # minGPT until 2022
    (r"^tok_emb\.", "wte."),
    (r"^pos_emb$", "wpe.weight"),
    (r"^blocks\.", "h."),
    (r"\.ln([12])\.", r".ln_\1."),
    (r"\.attn\.proj\.", ".attn.c_proj."),
    (r"\.mlp\.0\.", ".mlp.c_fc."),
    (r"\.mlp\.2\.", ".mlp.c_proj."),
)
_MINGPT_HEADS = {"gpt-nano": 3, "gpt-micro": 4, "gpt-mini": 6, "gopher-44m": 16}


def recognises(tensors: Tensors) -> bool:
    return any(
        name.endswith(("wte.weight", ".c_attn.weight", "tok_emb.weight")) for name in tensors
    )


def from_tensorflow(tensors: Tensors) -> Tensors:
    """Renames the variables under `model/` in PyTorch's style, and drops the optimizer's state."""
    weights = {}
    for name, weight in tensors.items():
        if name.startswith("model/") and not re.search(r"/(Adam|Adafactor)(_\d)?$", name):
            name = re.sub(r"^model/h(?=\d)", "model/h/", name).replace("/", ".")
            weights[f"{name}.weight" if name.endswith(("wte", "wpe")) else name] = weight
    if not recognises(weights):
        raise Unsupported("a TensorFlow model other than OpenAI's GPT-2")
    return weights


def unusual_setting(options: Options) -> str | None:
    activation = options.get("activation_function", "gelu_new")
    if not isinstance(activation, str) or ACTIVATIONS.get(activation) not in ("gelu", "gelu_tanh"):
        return Message("the activation {}", shown(activation))
    changed = (key for key, usual in _SWITCHES.items() if options.get(key, usual) != usual)
    return next((Message("the setting {}", key) for key in changed), None)


def read(holder: str, root: Options, options: Options, tensors: Tensors) -> Checkpoint:
    """`root` is the file's top level, and `options` the model's settings."""
    if feature := unusual_setting(options):
        raise Unsupported(feature)
    stored = _plainly_named(tensors)
    head = stored.pop("lm_head.weight", None)
    untied = options.get("tie_word_embeddings") is False
    if head and not untied:  # a tied embedding may be stored under either name, or under both
        head = None if head.is_alias_of(stored.setdefault("wte.weight", head)) else head
    vocab, width = matrix_shape(stored, "wte.weight")
    if "wpe.weight" not in stored:
        raise Unsupported("GPT-2's names with no position table")
    linear = matrix_shape(stored, "h.0.attn.c_attn.weight") == (3 * width, width)  # [out, in]

    config = GPTConfig(
        layers=max(count_layers(stored, r"h\.(\d+)\."), min(count(options, "n_layer"), 10_000)),
        width=width,
        inner=matrix_shape(stored, "h.0.mlp.c_fc.weight")[not linear],
        heads=count(options, "n_head", "num_attention_heads")
        or _MINGPT_HEADS.get(text_of(options, "model_type"), 0),
        context=matrix_shape(stored, "wpe.weight")[0],
        vocab=vocab,
        activation=ACTIVATIONS[options.get("activation_function", "gelu_new")],
        eps=epsilon(options, "layer_norm_epsilon"),
    )
    layout, notes = f"{holder} GPT-2", list[str]()
    text = TextHints(model_type="gpt2")
    if linear:
        layout, activation = _trainer(root, options, tensors, head is None, notes)
        config = replace(config, activation=activation)
        if not any(name.endswith(".bias") for name in stored):
            config = replace(config, biases=frozenset())
        dataset = text_of(find_options(root.get("config"), "dataset"), "dataset")
        table = f"data/{dataset}/meta.pkl" if re.fullmatch(r"\w[\w .-]*", dataset) else None
        text = TextHints(file=table, from_training_text=layout == "minGPT")
    if vocab in OPENAI_ROWS and (linear or holder == "TensorFlow"):
        text = replace(text, hub_id=OPENAI)

    shapes = config.shapes()
    ours = {their_names(name, GPT2)[0]: name for name in shapes}
    weights = {}
    for name, weight in stored.items():
        flipped = name.startswith("h.") and len(weight.shape) == 2 and not linear
        weights[ours.get(f"transformer.{name}", name)] = weight.transposed() if flipped else weight
    if head:
        weights[HEAD] = head
    if head or untied:
        shapes[HEAD] = (vocab, width)
    check_weights(weights, shapes)
    kept = {
        key: options[key] for key in _FOR_OTHER_TOOLS if isinstance(options.get(key), int | float)
    }

    def form(checkpoint: Checkpoint) -> StandardForm:
        settings, stored = standard_form(checkpoint)
        return settings | kept, stored

    return Checkpoint(layout, config, weights, form, heads_open=True, text=text, notes=notes)


def _plainly_named(tensors: Tensors) -> Tensors:
    """Returns the weights named as in transformers' `GPT2Model`, plus any `lm_head.weight`."""
    body, stored = body_prefix(tensors), {}
    for name, weight in tensors.items():
        if _MASKS.search(name):
            continue
        plain = name.removeprefix(body)
        for older, newer in _OLDER_NAMES:
            plain = re.sub(older, newer, plain)
        if len(weight.shape) == 3 and weight.shape[0] == 1:  # such as TensorFlow's [1, in, out]
            weight = weight.then(lambda matrix: matrix[0], weight.shape[1:])
        stored[name if plain in stored else plain] = weight
    for name in [name for name in stored if ".attn.query." in name]:
        parts = [name.replace("query", part) for part in ("query", "key", "value")]
        if all(part in stored for part in parts):
            stored[name.replace("query", "c_attn")] = Weight.stacked(list(map(stored.pop, parts)))
    return stored


def _trainer(
    root: Options, options: Options, tensors: Tensors, tied: bool, notes: list[str]
) -> tuple[str, Activation]:
    """Returns which of nanoGPT, build-nanogpt and minGPT saved the file, and its kind of GELU."""
    if "activation_function" in options:
        return "nanoGPT", ACTIVATIONS[options["activation_function"]]
    if "approximate" in options:  # an attribute of a pickled GELU module
        return "nanoGPT", "gelu_tanh" if options["approximate"] == "tanh" else "gelu"
    if "model_args" in root:  # early nanoGPT had no `bias` setting and used tanh GELU
        return "nanoGPT", "gelu" if "bias" in options else "gelu_tanh"
    if CLASS_KEY in as_options(root.get("config")) and "step" in root:
        return "build-nanogpt", "gelu_tanh"
    first = any(name.endswith("tok_emb.weight") for name in tensors)
    layout, exact = ("nanoGPT", True) if tied and not first else ("minGPT", first)
    notes.append(
        Message(
            "The checkpoint does not say which GELU it used; taking {}'s, the {} form. The "
            "other would move logits only slightly.",
            layout,
            "exact" if exact else "tanh",
        )
    )
    return layout, "gelu" if exact else "gelu_tanh"
