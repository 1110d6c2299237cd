"""Small models, and batches that differ from rank to rank and from step to step."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.pool import DEVICE
from tests.transport import size

WIDTH = 7  # No number of ranks in the tests divides it.


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=None):
        super().__init__()
        self.gain = 1 if hidden else 11 / size(11, 384)  # Keeps the wider one as easy to train.
        hidden = hidden or size(11, 384)
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.gain * self.down(torch.tanh(self.up(self.norm(x))))


class Stack(nn.Module):
    """Its units are the members of `blocks`; `stem` and `head` belong to the root."""

    def __init__(self, *blocks, width=WIDTH):
        super().__init__()
        self.stem, self.head = nn.Linear(width, width), nn.Linear(width, 2)
        self.blocks = nn.ModuleList(blocks or [Block(width) for _ in range(3)])

    def forward(self, x, order=None, call=lambda block, x: block(x)):
        x = self.stem(x)
        for index in range(len(self.blocks)) if order is None else order:
            x = call(self.blocks[index], x)
        return self.head(x)


def generator(step, rank):
    return torch.Generator().manual_seed(1000 * step + rank)


def rows(step=0, rank=0, width=WIDTH):
    return torch.randn(4, width, generator=generator(step, rank)).to(DEVICE)


def loss_of(output):
    return (output.float() - 0.5).square().mean()


# transformers' own architectures. Odd sizes give uneven shards; the blocks are just large enough
# for `units="auto"`.

VOCABULARY = 101
ARCHITECTURES = ["llama", "gpt2", "t5", "vit", "whisper"]


def build(name, hidden=None, layers=2):
    import transformers as hf

    hidden = hidden or size(401, 432)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    sizes = {"hidden_size": 64, "intermediate_size": hidden, "num_attention_heads": 4}
    sizes["num_hidden_layers"] = layers
    torch.manual_seed(0)
    if name == "llama":
        config = hf.LlamaConfig(**tokens, **sizes, num_key_value_heads=2, tie_word_embeddings=True)
        model = hf.LlamaForCausalLM(config)
    elif name == "gpt2":
        dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = hf.GPT2Config(
            **tokens, **dropout, n_embd=64, n_inner=hidden, n_layer=layers, n_head=4
        )
        model = hf.GPT2LMHeadModel(config)
    elif name == "t5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": hidden, "num_layers": layers, "num_heads": 4}
        # At ReLU's kink, one rounding decides whether an element has a gradient at all.
        sizes["feed_forward_proj"] = "gelu"
        config = hf.T5Config(**tokens, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
        model = hf.T5ForConditionalGeneration(config)
    elif name == "vit":
        config = hf.ViTConfig(**sizes, image_size=16, patch_size=8, num_labels=5)
        model = hf.ViTForImageClassification(config)
    elif name == "whisper":
        sizes = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 6}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": layers, f"{side}_ffn_dim": hidden}
            sizes[f"{side}_attention_heads"] = 4
        config = hf.WhisperConfig(**tokens, **sizes, decoder_start_token_id=1)
        model = hf.WhisperForConditionalGeneration(config)
    elif name == "resnet":
        sizes = {"embedding_size": 16, "hidden_sizes": [16, 80], "depths": [layers, layers]}
        config = hf.ResNetConfig(**sizes, layer_type="basic", num_labels=5)
        model = hf.ResNetForImageClassification(config)
    return model.to(DEVICE).train()


def task_loss(name, model, step, rank):
    source = generator(step, rank)
    tokens = torch.randint(3, VOCABULARY, (2, 9), generator=source).to(DEVICE)
    if name in ("vit", "resnet"):
        images = torch.randn(4, 3, 16, 16, generator=source).to(DEVICE)
        logits, targets = model(pixel_values=images).logits, tokens[0, :4] % 5
        return F.cross_entropy(logits.float(), targets)
    if name == "whisper":
        sound = torch.randn(2, 8, 12, generator=source).to(DEVICE)
        return model(input_features=sound, labels=tokens).loss
    return model(input_ids=tokens, labels=tokens).loss
