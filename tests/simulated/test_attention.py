"""When `tsharded train` puts FlashAttention 3 first among torch's attention kernels."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend

from tsharded.cli.train import attention

GPU = torch.device("cuda", 0)


def order():
    heads = torch.zeros(1, 1, 8, 8, device=GPU)
    F.scaled_dot_product_attention(heads, heads, heads)  # The first call sets torch's own order.
    return torch._C._get_sdp_priority_order()


@pytest.fixture
def activate():
    before = order()
    torch._C._set_sdp_priority_order(sorted(before, key=int(SDPBackend.CUDNN_ATTENTION).__ne__))
    with mock.patch.object(attention, "activate_flash_attention_impl") as activate:
        yield activate
    torch._C._set_sdp_priority_order(before)


def test_flash_attention_3_goes_before_cudnn_which_stays_for_masks(activate):
    assert attention.use_flash_attention_3(transformers.LlamaConfig(), GPU)
    activate.assert_called_once_with("FA3")
    assert order()[:2] == [int(SDPBackend.FLASH_ATTENTION), int(SDPBackend.CUDNN_ATTENTION)]


@pytest.mark.parametrize(
    ("config", "capability"),
    [(transformers.GPT2Config(), (9, 0)), (transformers.LlamaConfig(), (8, 0))],
    ids=["dropout", "Ampere"],
)
def test_nothing_changes_where_it_could_not_run(activate, config, capability):
    before = order()
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
        assert not attention.use_flash_attention_3(config, GPU)
    assert not activate.called
    assert order() == before


def test_nothing_changes_if_it_is_not_installed():
    before = order()
    with mock.patch.dict("sys.modules", flash_attn_interface=None):
        assert not attention.use_flash_attention_3(transformers.LlamaConfig(), GPU)
    assert order() == before
