"""What needs Transformer Engine's own kernels. The rest of this folder also runs on them."""

import copy

import pytest
import torch
from torch import nn

from tests.models import loss_of
from tests.parity import Pair, sharded, whole
from tests.pool import DEVICE
from tests.te.models import WIDTH, Net, fp8_step, net, recipes, tokens
from tsharded.config.recipes import as_recipe
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.interop.transformer_engine import check_modules
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.registry import select_kernels

_CAPABILITY = torch.cuda.get_device_capability() if DEVICE == "cuda" else (0, 0)
pytestmark = pytest.mark.skipif(_CAPABILITY < (8, 9), reason="needs a GPU with fp8")
hopper = pytest.mark.skipif(_CAPABILITY[0] != 9, reason="block scaling needs Hopper")
BOTH = ["Float8CurrentScaling", pytest.param("Float8BlockScaling", marks=hopper)]


def sample(magnitude):
    rows = torch.randn(256, 384, device=DEVICE) * torch.logspace(-3, 0, 256, device=DEVICE)[:, None]
    return (rows * magnitude).bfloat16()


def our_quantizer(recipe):
    return ActivationQuantizer(as_recipe(recipe), select_kernels("auto", torch.device(DEVICE)))


def assert_same(ours, data, scales):
    assert torch.equal(ours.data.view(torch.uint8), data)
    assert torch.equal(ours.scales, scales)


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("gradient", [False, True])
def test_tensorwise_bytes_and_scales_equal_tes(te, gradient, magnitude):
    x, quantizer = sample(magnitude), our_quantizer(recipes().Float8CurrentScaling())
    ours = quantizer.quantize_input(x, True)
    if gradient:
        ours = quantizer.quantize_gradient(x, ours[0], True)
    dtype = te.DType.kFloat8E5M2 if gradient else te.DType.kFloat8E4M3
    theirs = te.Float8CurrentScalingQuantizer(dtype, x.device)(x)
    for mine, data in zip(ours, (theirs._data, theirs._data.t()), strict=True):
        assert_same(mine, data, theirs._scale_inv.view(1, 1))


@hopper
@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e20])
def test_blockwise_bytes_and_scales_equal_tes(te, magnitude):
    x, quantizer = sample(magnitude), our_quantizer(recipes().Float8BlockScaling())
    options = {"fp8_dtype": te.DType.kFloat8E4M3, "rowwise": True, "columnwise": True}
    strips = te.Float8BlockQuantizer(block_scaling_dim=1, **options)(x)
    plain, transposed = quantizer.quantize_input(x, True)
    assert_same(plain, strips._rowwise_data, strips._rowwise_scale_inv.t())
    assert_same(transposed, strips._columnwise_data, strips._columnwise_scale_inv.t())

    blocks = te.Float8BlockQuantizer(block_scaling_dim=2, **options)(x)
    scales = quantizer.scaling.scale(ScaleGranularity.BLOCK.amax(x))
    assert torch.equal(scales.reciprocal(), blocks._rowwise_scale_inv[:, :3])


@pytest.mark.parametrize("name", BOTH)
def test_our_layer_computes_what_te_linear_does(te, name):
    """bf16 holds these weights exactly, so both sides quantize the same numbers."""
    recipe = getattr(recipes(), name)()
    theirs = te.Linear(WIDTH, 256, bias=False, params_dtype=torch.bfloat16)
    ours = nn.Linear(WIDTH, 256, bias=False)
    ours.weight.data.copy_(theirs.weight)
    sharded(ours, precision=recipe)
    x, y = (tokens().bfloat16().requires_grad_() for _ in range(2))
    with te.autocast(recipe=recipe):
        expected = theirs(y)
    actual, grad = ours(x), torch.randn_like(expected)
    torch.autograd.backward([actual, expected], [grad, grad])
    pairs = [(actual, expected), (x.grad, y.grad), (whole(ours.weight.grad), theirs.weight.grad)]
    assert max(relative_error(*pair) for pair in pairs) < 5e-3  # fp8's own error is 4e-2.


def assert_gradients_follow(pair, step, tolerance):
    """Not exactly: attention's backward is not deterministic, and fp8 magnifies the difference."""
    for _ in range(3):
        pair.backward(step)
        ours = torch.cat([whole(param.grad).flatten() for param in pair.model.parameters()])
        theirs = torch.cat([param.grad.flatten() for param in pair.reference.parameters()])
        assert relative_error(ours, theirs) < tolerance
        pair.step()


@pytest.mark.parametrize("fuse_qkv_params", [True, False])
@pytest.mark.parametrize("name", BOTH)
def test_transformer_layers(te, name, fuse_qkv_params):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": fuse_qkv_params}
    options |= {"normalization": "RMSNorm", "activation": "swiglu"}
    pair = Pair(Net(*(te.TransformerLayer(WIDTH, 256, 4, **options) for _ in range(2))))

    def call(block, x):
        return block(x.view(64, 2, WIDTH)).view_as(x)

    assert_gradients_follow(pair, fp8_step(te, getattr(recipes(), name)(), call=call), 2e-2)


def test_grouped_linear(te):
    pair = Pair(Net(*(te.GroupedLinear(2, WIDTH, WIDTH) for _ in range(2))))
    pair.train(fp8_step(te, call=lambda block, x: block(x, [96, 32])))


def test_delayed_scaling(te):
    """The unsharded model sees both ranks' batches in turn, so its scales differ."""
    assert_gradients_follow(Pair(net(te, "Linear")), fp8_step(te, recipes().DelayedScaling()), 0.2)


def test_a_real_cuda_graph_is_refused(te):
    layer = te.Linear(WIDTH, WIDTH)
    expected = copy.deepcopy(layer)(tokens())
    layer = te.make_graphed_callables(layer, (tokens(),))
    torch.testing.assert_close(loss_of(layer(tokens())), loss_of(expected))
    with pytest.raises(ValueError, match="went through make_graphed_callables"):
        check_modules(layer)
