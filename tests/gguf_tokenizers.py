"""A tiny GPT-2 with each kind of tokenizer that GGUF can hold."""

import io

import sentencepiece

from model.checkpoints.record import TextHints
from model.tokenization import open_tokenizer
from model.training.learners import new_tokenizers
from tests.gguf_files import TEXTS
from tests.tuning import RUSSIAN, sentences, tiny_gpt2

_AS_LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
TOKENIZERS = {
    "learned": 400,
    "characters": 0,
    "as llama": {"model_type": "bpe"} | _AS_LLAMA,
    "as gemma": {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": ["\n\n", "<b>"]} | _AS_LLAMA,
    "bpe without bytes": {"model_type": "bpe"},
    "unigram": {"model_type": "unigram"},
}  # fmt: skip


def model_with(kind, folder):
    texts, settings = [*sentences(200), *sentences(200, RUSSIAN), *TEXTS[:5]], TOKENIZERS[kind]
    (source := folder / "source").mkdir()
    if isinstance(settings, int):
        new_tokenizers.learn(texts, settings, source)
        file = source / "tokenizer.json"
    else:
        file, learned = source / "spiece.model", io.BytesIO()
        size = {
            "vocab_size": 200 + 256 * ("byte_fallback" in settings),
            "hard_vocab_limit": False,
            "character_coverage": 1,
        }
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=learned, minloglevel=2, **size | settings
        )
        file.write_bytes(learned.getvalue())
    kept = file.read_bytes()
    tiny_gpt2(
        source,
        vocab_size=open_tokenizer(file, TextHints()).tokenizer.size + 5,
        eos_token_id=None,
        bos_token_id=None,
    )
    (source / "tokenizer.json").unlink()
    file.write_bytes(kept)
    return source
