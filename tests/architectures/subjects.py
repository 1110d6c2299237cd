"""How a model of transformers or diffusers is built, opened and given a loss."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers as hf
from torch.utils._pytree import tree_map_only

from tests.architectures.shrinking import SPECIAL_TOKENS, VOCABULARY, shrink
from tests.pool import DEVICE

SEQUENCES = 2
LENGTH = 16


def tokens(length=LENGTH):
    return torch.randint(4, VOCABULARY - SPECIAL_TOKENS, (SEQUENCES, length))


def text():
    """The second sequence is padded."""
    input_ids = tokens()
    mask = torch.ones_like(input_ids)
    mask[1, -3:] = 0
    labels = input_ids.masked_fill(mask == 0, -100)
    return {"input_ids": input_ids, "attention_mask": mask, "labels": labels}


@dataclass(frozen=True)
class Transformer:
    class_name: str
    inputs: Callable[[], dict] = text
    changes: dict = field(default_factory=dict)  # To the config, where `shrink` falls short.
    required: dict = field(default_factory=dict)  # By a config whose defaults are not valid.
    needs_cast: bool = False  # Unsharded, it cannot run with the weights that it keeps in fp32.

    @property
    def _class(self):
        return getattr(hf, self.class_name)

    def build(self):
        config = self._class.config_class(**copy.deepcopy(self.required))
        return self._class(shrink(config, self.changes))

    def open(self, folder, dtype):
        return self._class.from_pretrained(folder, dtype=dtype)

    def blank(self, folder):
        config = self._class.config_class.from_pretrained(folder)
        with torch.device("meta"):
            return self._class(config)

    def loss(self, model, inputs):
        output = model(**inputs)
        return output.loss if "loss" in output else _distance_from_noise(output.logits)


@dataclass(frozen=True)
class Diffuser:
    class_name: str
    inputs: Callable[[], dict]
    config: dict
    needs_cast = False

    @property
    def _class(self):
        import diffusers  # It takes seconds, which the other tests need not wait for.

        return getattr(diffusers, self.class_name)

    def build(self):
        return self._class(**self.config)

    def open(self, folder, dtype):
        return self._class.from_pretrained(folder, torch_dtype=dtype)

    def blank(self, folder):
        from accelerate import init_empty_weights

        # As in `from_pretrained`, buffers are real: only the constructor can compute them.
        with init_empty_weights():
            return self._class.from_config(self._class.load_config(folder))

    def loss(self, model, inputs):
        return _distance_from_noise(model(**inputs).sample)


def _distance_from_noise(prediction):
    noise = torch.randn(prediction.shape).to(prediction.device)
    return torch.nn.functional.mse_loss(prediction.float(), noise)


def backward(subject, model, seed, dtype=torch.float32):
    """On the batch of `seed`. An unsharded model in 16 bits needs its features in that `dtype`."""

    def prepare(tensor):
        is_feature = tensor.is_floating_point() and tensor.ndim > 1
        return tensor.to(DEVICE, dtype if is_feature else tensor.dtype)

    torch.manual_seed(seed)
    np.random.seed(seed)  # Speech models draw their masks from it.
    inputs = tree_map_only(torch.Tensor, prepare, subject.inputs())
    subject.loss(model.train(), inputs).backward()
