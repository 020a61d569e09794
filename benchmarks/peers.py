"""Other engines, each as a function (prompt ids, new tokens, samples) with top-k sampling on."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from benchmarks.common import TOP_K

Engine = Callable[[list[int], int, int], object]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) for package in packages)


def with_transformers(name: str, dtype: object = torch.float32) -> Engine:
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return of_network(network)


def of_network(network: transformers.PreTrainedModel) -> Engine:
    network.generation_config.suppress_tokens = None

    def run(ids: list[int], new: int, samples: int) -> object:
        batch = torch.tensor([ids] * samples, device=network.device)
        lengths = {"max_new_tokens": new, "min_new_tokens": new}
        mask = torch.ones_like(batch)
        return network.generate(
            batch, attention_mask=mask, do_sample=True, top_k=TOP_K, **lengths
        ).tolist()

    return run


def with_ctranslate2(name: str, kind: str, scratch: Path, threads: int) -> Engine:
    import ctranslate2

    folder = str(scratch / f"ctranslate2-{kind}")
    ctranslate2.converters.TransformersConverter(name).convert(
        folder, quantization=kind, force=True
    )
    generator = ctranslate2.Generator(folder, compute_type=kind, intra_threads=threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def run(ids: list[int], new: int, samples: int) -> object:
        return generator.generate_batch(
            [tokenizer.convert_ids_to_tokens(ids)] * samples,
            max_length=new,
            min_length=new,
            sampling_topk=TOP_K,
            include_prompt_in_result=False,
        )

    return run


def with_llama_cpp(name: str, scratch: Path, threads: int) -> Engine:
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return as_llama_cpp(network, "Q8_0", scratch, n_threads=threads, n_threads_batch=threads)


def as_llama_cpp(
    network: transformers.PreTrainedModel, kind: str, scratch: Path, **options: int
) -> Engine:
    """A GPT-2 in one of llama.cpp's formats, for one stream."""
    import llama_cpp

    path = scratch / f"{kind}.gguf"
    _write_gguf(network, kind, path)
    llama = llama_cpp.Llama(str(path), n_ctx=1024, verbose=False, **options)

    def run(ids: list[int], new: int, samples: int) -> object:
        llama.reset()
        return [
            token
            for _, token in zip(range(new), llama.generate(ids, top_k=TOP_K, top_p=1, min_p=0))
        ]

    return run


def _write_gguf(network: transformers.PreTrainedModel, kind: str, path: Path) -> None:
    import gguf

    config, writer = network.config, gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names, format = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer),
        gguf.GGMLQuantizationType[kind],
    )
    for key, tensor in network.named_parameters():
        target = names.get_name(key, try_suffixes=(".weight", ".bias"))
        array = (tensor.t() if ".h." in key else tensor).detach().float().cpu().contiguous().numpy()
        if array.ndim == 2 and "wpe" not in key:
            writer.add_tensor(target, gguf.quants.quantize(array, format), raw_dtype=format)
        else:
            writer.add_tensor(target, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
