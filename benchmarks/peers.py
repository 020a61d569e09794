"""Other engines, each as a function (prompt ids, new tokens, samples) with top-k sampling on."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

TOP_K = 50
Engine = Callable[[list[int], int, int], object]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) for package in packages)


def with_transformers(name: str, dtype: object = torch.float32, device: str = "cpu") -> Engine:
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    network.generation_config.suppress_tokens = None

    def run(ids: list[int], new: int, samples: int) -> object:
        batch = torch.tensor([ids] * samples, device=device)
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
    """Q8_0, one stream."""
    import llama_cpp

    path = scratch / "q8_0.gguf"
    _write_gguf(name, path)
    llama = llama_cpp.Llama(
        str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def run(ids: list[int], new: int, samples: int) -> object:
        llama.reset()
        return [
            token
            for _, token in zip(range(new), llama.generate(ids, top_k=TOP_K, top_p=1, min_p=0))
        ]

    return run


def _write_gguf(name: str, path: Path) -> None:
    import gguf

    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = network.config, gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for key, tensor in network.named_parameters():
        target = names.get_name(key, try_suffixes=(".weight", ".bias"))
        array = (tensor.t() if ".h." in key else tensor).detach().contiguous().numpy()
        if array.ndim == 2 and "wpe" not in key:
            writer.add_tensor(target, gguf.quants.quantize(array, q8), raw_dtype=q8)
        else:
            writer.add_tensor(target, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
