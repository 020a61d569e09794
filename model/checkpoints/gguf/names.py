"""What GGUF calls the parts of our network. See `families/names.py` for the form of a naming."""

from ..families.names import Naming
from .architectures import Architecture

EMBEDDING, OUTPUT, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
VISION = ("v.", "mm.")  # Ollama keeps a model's vision tower in the same file
_NAMING: Naming = {
    "word_embeddings": "token_embd",
    "embedding_layernorm": "token_embd_norm",
    "position_embeddings": "position_embd",
    "transformer.final_layernorm": "output_norm",
    "head.linear": "output",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "attention.q_layernorm": "attn_q_norm",
    "attention.k_layernorm": "attn_k_norm",
    "attention.dense": "attn_output",
    "attention_output_layernorm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.dense_4h_to_h": "ffn_down",
    "mlp_output_layernorm": "post_ffw_norm",
}


def naming_of(architecture: Architecture, fused_qkv: bool) -> Naming:
    """llama.cpp takes Q, K and V as one tensor in any architecture, and so does the reader."""
    has_gate = architecture.block.gated and not architecture.fused_gate
    return _NAMING | {
        "attention.query_key_value": "attn_qkv" if fused_qkv else ("attn_q", "attn_k", "attn_v"),
        "mlp.dense_h_to_4h": ("ffn_gate", "ffn_up") if has_gate else "ffn_up",
    }
