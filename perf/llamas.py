"""The configs of Llama 3, whose files are behind a licence form."""

from typing import Any

# Width, hidden width and layers.
SIZES = {"8B": (4096, 14336, 32), "70B": (8192, 28672, 80), "405B": (16384, 53248, 126)}
SIZES["1T"] = (20480, 81920, 170)  # Made up, in about the same proportions.


def llama(size: str) -> Any:
    import transformers

    width, hidden, layers = SIZES[size]
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=8192,
    )
