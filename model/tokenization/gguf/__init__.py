"""The tokenizer in a GGUF file's metadata: `reading` builds it, and `writing` describes ours."""
