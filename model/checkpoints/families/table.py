"""Every family that our own network computes. `convert` writes the first that fits."""

from dataclasses import replace

from ...networks.config import BLOCK_BIASES, GPTConfig
from ...networks.positions import Rotary
from . import names, windows
from .family import Family
from .keys import (
    ActivationName,
    Biases,
    Copy,
    EmbeddingScale,
    Epsilon,
    HeadSize,
    InnerWidth,
    KeyValueHeads,
    Only,
    QueryScalar,
    Sinusoids,
    Size,
    SoftCap,
    Switch,
)
from .rope import InterleavedRope, LayersWithoutRope, Rope, RopeByLayerType
from .windows import LayerWindows, NeoWindows, OneWindow

_GPT2 = GPTConfig(0, 0, 0, 0, 0, 0)
_ONE_NORM = {"parallel_residual": True, "shared_norm": True}
_PARALLEL = replace(_GPT2, parallel_residual=True, shared_norm=True)
_LLAMA = replace(_GPT2, norm="rms", gated=True, biases=frozenset())
_GEMMA = replace(_LLAMA, output_norms=True)

_LAYERS, _HEADS = Size("layers", "num_hidden_layers"), Size("heads", "num_attention_heads")
_WIDTH, _CONTEXT = Size("width", "hidden_size"), Size("context", "max_position_embeddings")
_SIZES = (_LAYERS, _WIDTH, _HEADS, _CONTEXT, Size("inner", "intermediate_size"))
_GPT2_KEYS = (
    Size("layers", "n_layer", ("num_hidden_layers",)),
    Size("width", "n_embd", ("hidden_size",)),
    Size("heads", "n_head", ("num_attention_heads",)),
    Size("context", "n_positions", ("max_position_embeddings",)),
    Copy("context", "n_ctx"),
    InnerWidth("n_inner"),
    ActivationName("activation_function", "gelu_new"),
    Epsilon("layer_norm_epsilon"),
)
_SCALED_SCORES = Switch("scale_attn_weights", True, off={"attention_scale": 1.0})
_SILU, _RELU2 = ActivationName("hidden_act", "silu"), ActivationName("hidden_act", "relu2")
_RMS_EPS, _LAYER_EPS = Epsilon("rms_norm_eps", 1e-6), Epsilon("layer_norm_eps")
_ATTENTION_BIAS = Biases("attention_bias", ("query_key_value", "dense"))
_OPTIONAL_BIASES = (_ATTENTION_BIAS, Biases("mlp_bias", ("mlp",)))
_QWEN_WINDOWS = LayerWindows(windows.later_layers, switch="use_sliding_window")
_GEMMA_KEYS = (
    *(*_SIZES, KeyValueHeads(4), HeadSize(256), _RMS_EPS, _ATTENTION_BIAS),
    ActivationName("hidden_activation", "gelu_pytorch_tanh"),
    EmbeddingScale(),
    QueryScalar(),
    Only("use_bidirectional_attention"),
)
_GEMMA3_KEYS = (
    *_GEMMA_KEYS,
    LayerWindows(windows.all_but_every_nth_layer),
    RopeByLayerType(),
    Only("attn_logit_softcapping", (None,)),
)

# fmt: off
FAMILIES = (
    Family(
        "gpt2", "GPT2LMHeadModel", names.GPT2, _GPT2,
        (*_GPT2_KEYS, _SCALED_SCORES, Only("scale_attn_by_inverse_layer_idx")),
        tied=True, transposed=True,
    ),
    Family(
        "gpt_bigcode", "GPTBigCodeForCausalLM", names.GPT2, _GPT2,
        (*_GPT2_KEYS, _SCALED_SCORES, Switch("multi_query", True, on={"query_groups": 1})),
        tied=True, qkv_by_head=True,
    ),
    Family(
        "bloom", "BloomForCausalLM", names.BLOOM,
        replace(_GPT2, positions="alibi", embedding_norm=True),
        (
            Size("layers", "n_layer", ("num_hidden_layers",)),
            Size("width", "hidden_size", ("n_embed",)),
            Size("heads", "n_head", ("num_attention_heads",)),
            Size("context", "max_position_embeddings", ("n_positions", "max_seq_len"), 2048),
            InnerWidth(None), Epsilon("layer_norm_epsilon"),
            Only("apply_residual_connection_post_layernorm"), Only("slow_but_exact"),
        ),
        tied=True, qkv_by_head=True,
    ),
    Family(
        "llama", "LlamaForCausalLM", names.LLAMA, _LLAMA,
        (*_SIZES, KeyValueHeads(), HeadSize(), _SILU, _RMS_EPS, *_OPTIONAL_BIASES, Rope()),
    ),
    Family(
        "mistral", "MistralForCausalLM", names.LLAMA, _LLAMA,
        (*_SIZES, KeyValueHeads(8), HeadSize(), _SILU, _RMS_EPS, Rope(), OneWindow(4096)),
    ),
    Family(
        "qwen2", "Qwen2ForCausalLM", names.LLAMA,
        replace(_LLAMA, biases=frozenset({"query_key_value"})),
        (*_SIZES, KeyValueHeads(32), HeadSize(), _SILU, _RMS_EPS, Rope(), _QWEN_WINDOWS),
    ),
    Family(
        "qwen3", "Qwen3ForCausalLM", names.LLAMA, replace(_LLAMA, qk_norm=True),
        (
            *_SIZES, KeyValueHeads(32), HeadSize(128), _SILU, _RMS_EPS, _ATTENTION_BIAS,
            Rope(), _QWEN_WINDOWS,
        ),
    ),
    Family(
        "phi3", "Phi3ForCausalLM", names.PHI3, _LLAMA,
        (
            *_SIZES, KeyValueHeads(), HeadSize(), _SILU, Epsilon("rms_norm_eps"),
            Rope(fraction=1, scalable=False), OneWindow(),
        ),
    ),
    Family(
        "arcee", "ArceeForCausalLM", names.UNGATED_LLAMA, replace(_LLAMA, gated=False),
        (
            *_SIZES, KeyValueHeads(), HeadSize(), _RELU2, Epsilon("rms_norm_eps"),
            *_OPTIONAL_BIASES, Rope(),
        ),
    ),
    Family(
        "nemotron", "NemotronForCausalLM", names.UNGATED_LLAMA, _GPT2,
        (
            *_SIZES, KeyValueHeads(), HeadSize(), _RELU2, Epsilon("norm_eps"),
            *_OPTIONAL_BIASES, Rope(fraction=0.5),
        ),
        norms_less_one=True,
        is_preferred=lambda config: config.activation == "squared_relu"
        or (config.kv_width, config.query_width) != (config.width, config.width),
    ),
    Family(
        "gpt_neox", "GPTNeoXForCausalLM", names.GPT_NEOX, _GPT2,
        (
            *_SIZES, ActivationName("hidden_act", "gelu"), _LAYER_EPS,
            replace(_ATTENTION_BIAS, default=True),
            Rope(fraction=0.25, base_name="rotary_emb_base", fraction_name="rotary_pct"),
            Switch("use_parallel_residual", True, on={"parallel_residual": True}),
        ),
        qkv_by_head=True, in_modules={"embed_out.": "lm_head."},
    ),
    Family(
        "persimmon", "PersimmonForCausalLM", names.PERSIMMON, _GPT2,
        (
            *_SIZES, _RELU2, _LAYER_EPS, Rope(fraction=0.5),
            Switch("qk_layernorm", True, on={"qk_norm": True}),
        ),
        qkv_by_head=True,
    ),
    Family(
        "stablelm", "StableLmForCausalLM", names.LLAMA,
        replace(_GPT2, gated=True, biases=frozenset({"norm"})),
        (
            *_SIZES, KeyValueHeads(32), _SILU, _LAYER_EPS, Rope(fraction=0.25),
            Biases("use_qkv_bias", ("query_key_value",)), Only("qk_layernorm"),
            Switch("use_parallel_residual", False, on=_ONE_NORM),
        ),
    ),
    Family(
        "gpt_neo", "GPTNeoForCausalLM", names.GPT_NEO,
        replace(_GPT2, attention_scale=1.0, biases=BLOCK_BIASES - {"query_key_value"}),
        (
            Size("layers", "num_layers", ("num_hidden_layers",)),
            Size("heads", "num_heads", ("num_attention_heads",)),
            _WIDTH, _CONTEXT, InnerWidth("intermediate_size"), NeoWindows(),
            ActivationName("activation_function", "gelu_new"), Epsilon("layer_norm_epsilon"),
        ),
        tied=True,
    ),
    Family(
        "gptj", "GPTJForCausalLM", names.GPT_J,
        replace(
            _PARALLEL, positions=Rotary(0, interleaved=True),
            biases=frozenset({"mlp", "norm", "head"}),
        ),
        (*_GPT2_KEYS, InterleavedRope()),
    ),
    Family(
        "opt", "OPTForCausalLM", names.OPT, replace(_GPT2, position_offset=2),
        (
            _LAYERS, _WIDTH, _HEADS, _CONTEXT, Size("inner", "ffn_dim"),
            ActivationName("activation_function", "relu"),
            Biases("enable_bias", ("query_key_value", "dense", "mlp"), True),
            Only("do_layer_norm_before", (True,)), Only("_remove_final_layer_norm"),
        ),
        tied=True,
    ),
    Family(
        "xglm", "XGLMForCausalLM", names.XGLM, _GPT2,
        (
            Size("layers", "num_layers", ("num_hidden_layers",)),
            Size("width", "d_model", ("hidden_size",)),
            Size("heads", "attention_heads", ("num_attention_heads",)),
            _CONTEXT, Size("inner", "ffn_dim"), ActivationName("activation_function", "gelu"),
            EmbeddingScale("scale_embedding"), Sinusoids(),
        ),
        tied=True,
    ),
    Family(
        "phi", "PhiForCausalLM", names.PHI, replace(_PARALLEL, biases=BLOCK_BIASES | {"head"}),
        (
            *_SIZES, KeyValueHeads(), ActivationName("hidden_act", "gelu_new"), _LAYER_EPS,
            Rope(fraction=0.5), Switch("qk_layernorm", False, on={"qk_norm": True}),
        ),
    ),
    Family(
        "smollm3", "SmolLM3ForCausalLM", names.LLAMA, _LLAMA,
        (
            *_SIZES, KeyValueHeads(4), HeadSize(), _SILU, _RMS_EPS, *_OPTIONAL_BIASES,
            Rope(base=2_000_000), LayersWithoutRope(),
            LayerWindows(windows.layers_without_rope, None, switch="use_sliding_window"),
        ),
        tied=True,
    ),
    Family(
        "gemma2", "Gemma2ForCausalLM", names.GEMMA, _GEMMA,
        (
            *_GEMMA_KEYS, LayerWindows(windows.even_layers), Rope(),
            SoftCap("attention_cap", "attn_logit_softcapping", 50),
            SoftCap("logit_cap", "final_logit_softcapping", 30),
        ),
        tied=True, norms_less_one=True,
    ),
    Family(
        "gemma3_text", "Gemma3ForCausalLM", names.GEMMA, replace(_GEMMA, qk_norm=True),
        (*_GEMMA3_KEYS, SoftCap("logit_cap", "final_logit_softcapping")),
        tied=True, norms_less_one=True,
    ),
    Family(
        "gemma3", "Gemma3ForConditionalGeneration", names.WRAPPED_GEMMA,
        replace(_GEMMA, qk_norm=True),
        (
            *_GEMMA3_KEYS, Only("final_logit_softcapping", (None,)),
            Only("model_type", ("gemma3_text",)),
        ),
        tied=True, norms_less_one=True,
        other_networks=("vision_tower.", "multi_modal_projector."),
        in_modules={
            "language_model.model.": "model.language_model.",
            "language_model.lm_head.": "lm_head.",
            "vision_tower.": "model.vision_tower.",
            "multi_modal_projector.": "model.multi_modal_projector.",
        },
    ),
)
# fmt: on

BY_MODEL_TYPE = {family.model_type: family for family in FAMILIES}
# The `text_config` of Google's own Gemma 3 folders leaves out the sizes that are the defaults.
GEMMA3_SIZES = {"vocab_size": 262_208, "num_attention_heads": 8, "max_position_embeddings": 131_072}
