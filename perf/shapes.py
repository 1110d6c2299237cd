"""The Llamas and the mixtures of experts that the benchmarks use."""

from typing import Any, NamedTuple


class Block(NamedTuple):
    width: int
    hidden: int
    kv_width: int

    def shapes(self) -> list[tuple[int, ...]]:
        width, hidden, kv_width = self
        attention = [(width, width), (kv_width, width), (kv_width, width), (width, width)]
        return [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]

    def llama(self, layers: int, vocabulary: int = 256) -> Any:
        """A transformers model of such blocks, on the default device."""
        import transformers

        head = min(128, self.kv_width)
        config = transformers.LlamaConfig(
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_hidden_layers=layers,
            num_attention_heads=self.width // head,
            num_key_value_heads=self.kv_width // head,
            vocab_size=vocabulary,
            max_position_embeddings=1 << 17,
            use_cache=False,
        )
        return transformers.LlamaForCausalLM(config)


BLOCKS = {
    "llama-8b": Block(4096, 14336, 1024),
    "llama-70b": Block(8192, 28672, 1024),
    "small": Block(1024, 3584, 256),  # These have the proportions of 8B, at sizes for a CPU.
    "narrow": Block(512, 1792, 128),
    "tiny": Block(256, 896, 64),
    "minute": Block(128, 128, 32),  # The least at which all of it can go direct on 8 ranks.
}


class Mixture(NamedTuple):
    """A block with the proportions of Qwen3-30B-A3B's."""

    width: int
    experts: int
    top_k: int = 8

    @property
    def hidden(self) -> int:
        """Of one expert."""
        return self.width * 3 // 8

    def config(self, layers: int, vocabulary: int = 256) -> Any:
        import transformers

        head = min(128, self.width // 4)
        return transformers.Qwen3MoeConfig(
            hidden_size=self.width,
            moe_intermediate_size=self.hidden,
            num_experts=self.experts,
            num_experts_per_tok=self.top_k,
            norm_topk_prob=True,
            num_hidden_layers=layers,
            num_attention_heads=2 * self.width // head,
            num_key_value_heads=self.width // 4 // head,
            head_dim=head,
            vocab_size=vocabulary,
            max_position_embeddings=1 << 17,
            use_cache=False,
            experts_implementation="grouped_mm",
        )


QWEN3_30B = Mixture(2048, 128)

# The mixture that is measured in place of each of `BLOCKS`.
MIXTURES = {
    **dict.fromkeys(["llama-8b", "llama-70b"], QWEN3_30B),
    "small": Mixture(1024, 64),
    "narrow": Mixture(512, 32),
    "tiny": Mixture(256, 16),
    "minute": Mixture(128, 8, top_k=2),
}
