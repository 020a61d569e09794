"""llama.cpp's own benchmark, run on a Llama-style model that is saved in a Hugging Face folder."""

import json
import subprocess
from pathlib import Path

import torch
import transformers


class LlamaBench:
    """`programs` is the folder that holds `llama-bench` and `llama-quantize`."""

    def __init__(self, programs: Path, name: str, scratch: Path, threads: int) -> None:
        self._programs, self._scratch, self._threads = programs, scratch, threads
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
        _write_gguf(network, scratch / "F16.gguf")

    def _run(self, program: str, *arguments: object) -> bytes:
        command = [str(part) for part in (self._programs / program, *arguments)]
        return subprocess.run(command, capture_output=True, check=True).stdout

    def speeds(self, kind: str, prompt: int, new: int) -> tuple[float, float]:
        """Returns the tokens per second of prefill and of decoding, with weights of this kind."""
        path = self._scratch / f"{kind}.gguf"
        if not path.exists():
            self._run("llama-quantize", self._scratch / "F16.gguf", path, kind)
        sizes = ("-p", prompt, "-n", new, "-t", self._threads, "-r", 1)
        prefill, decode = json.loads(self._run("llama-bench", "-m", path, *sizes, "-o", "json"))
        return prefill["avg_ts"], decode["avg_ts"]


def _write_gguf(network: transformers.PreTrainedModel, path: Path) -> None:
    """The file is good for timing only: it has no tokenizer, and RoPE's rows are not permuted."""
    import gguf

    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in network.named_parameters():
        array = (weight if weight.dim() == 2 else weight.float()).detach().numpy()
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
