"""Finds out whether a model can keep the examples in a row apart, by trying it."""

from functools import partial
from typing import Any

import torch
import transformers

from tsharded.cli.train.packed_attention import (
    OWN_IMPLEMENTATIONS,
    Packing,
    call_with_rows,
    register,
)
from tsharded.cli.train.ranks import Ranks
from tsharded.context_parallel.blocks import unsplit
from tsharded.monitor.out_of_memory import is_out_of_memory

_LENGTH = 16  # Tokens in the probe's example.
_TOLERANCE = 1e-5  # Of the largest logit. In 16 bits it means that the results are equal.


def enable_packing(model: Any, seq_len: int, ranks: Ranks) -> bool:
    """Give the sharded `model` packed attention, if that is all it needs. Every rank must call."""
    config = model.config.get_text_config()
    own = config._attn_implementation
    if own not in OWN_IMPLEMENTATIONS or _depends_on_the_place_in_a_row(config, seq_len):
        return False
    if not _text_model(model, config)._supports_attention_backend:
        return False
    config._attn_implementation = register(own)
    model.eval()
    try:
        # Split between ranks, the two examples would get different scales in fp8.
        with torch.no_grad(), unsplit(model):
            passed = _keeps_examples_apart(model, config.vocab_size, seq_len, ranks.device)
    except Exception as error:  # A model that computes with its mask may raise anything.
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        passed = False
    finally:
        model.train()
    if ranks.sum(passed, "the ranks that can pack") == ranks.size:
        return True
    config._attn_implementation = own
    return False


def _text_model(model: Any, config: Any) -> Any:
    models = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
    return next((each for each in models if each.config is config), models[0])


def _depends_on_the_place_in_a_row(config: Any, seq_len: int) -> bool:
    """Llama 4 scales queries by their place in the row, but further on than the probe looks."""
    return bool(getattr(config, "attn_temperature_tuning", False)) and seq_len >= config.floor_scale


def _keeps_examples_apart(model: Any, vocab_size: int, seq_len: int, device: torch.device) -> bool:
    """Run one example twice in a row, and see whether both times give the same logits.

    They do not if a recurrent or convolutional layer carries the first into the second, or if the
    model counts positions itself.
    """
    length = min(_LENGTH, seq_len // 2)
    generator = torch.Generator().manual_seed(0)
    example = torch.randint(vocab_size // 2, vocab_size, (1, length), generator=generator).to(
        device
    )
    twice = Packing.of([[length, length]], 2 * length, device)
    first, second = call_with_rows(model, example.repeat(1, 2), twice).logits.chunk(2, dim=1)

    # Positions that start at 0 must be the model's own. RoBERTa's start at 2.
    positions = torch.arange(length, device=device)[None]
    given = call_with_rows(partial(model, position_ids=positions), example, None).logits
    counted = call_with_rows(model, example, None).logits
    return _agree(first, second) and _agree(given, counted)


def _agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool((first - second).abs().max() <= _TOLERANCE * first.abs().max())
