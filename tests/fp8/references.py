"""Quantization by other means than ours."""

import copy
from functools import partial

import pytest
import torch
from torch import nn


def torchao_quantized(matrix, dtype=torch.float8_e4m3fn, rowwise=False):
    """The data, and the scales that torchao would hand to the matmul."""
    config = pytest.importorskip("torchao.float8.config")
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    kinds = config.ScalingGranularity
    result = hp_tensor_to_float8_dynamic(
        matrix,
        dtype,
        LinearMMConfig(),
        scaling_granularity=kinds.AXISWISE if rowwise else kinds.TENSORWISE,
        axiswise_dim=-1 if rowwise else None,
        round_scales_to_power_of_2=rowwise,
    )
    return result._data, result._scale.reciprocal().reshape(-1, 1)


def rounded_weight(weight, precision, inputs_first=False):
    """What is left of a whole weight after quantizing it, one scale at a time, in fp64."""
    if inputs_first:
        return rounded_weight(weight.t(), precision).t()
    rows, columns = weight.shape
    height, width = {"fp8": (rows, columns), "fp8-rowwise": (1, columns)}.get(precision, (128, 128))
    result = weight.detach().double().cpu().clone()
    for band in result.split(height):
        for cell in band.split(width, dim=1):
            scale = (448 / cell.abs().max().clamp(min=1e-12)).float()
            if precision != "fp8":
                scale = scale.double().log2().floor().exp2().float()
            data = (cell.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            cell.copy_(data.double() * scale.reciprocal().double())
    return result


def with_rowwise_layers(model, keep):
    """A bf16 copy of `model`, whose linear layers but `keep` do rowwise fp8 in plain PyTorch."""
    result = copy.deepcopy(model).bfloat16()
    for path, layer in result.named_modules():
        if isinstance(layer, nn.Linear) and path != keep:
            master = model.get_submodule(path).weight.detach()
            layer.forward = partial(_rowwise_forward, layer, master)
    return result


def _rowwise_forward(layer, master, x):
    return _RowwiseLinear.apply(x, layer.weight, layer.bias, master)


def _row_scales(matrix):
    amax = matrix.abs().amax(1, keepdim=True).double().clamp(min=1e-30)
    return (448 / amax).log2().floor().exp2().float()


def _rounded_rows(matrix):
    scales = _row_scales(matrix)
    return (matrix.float() * scales).to(torch.float8_e4m3fn).float() / scales


class _RowwiseLinear(torch.autograd.Function):
    """Its values come from the fp32 `master`, and its gradient goes to the bf16 `weight`."""

    @staticmethod
    def forward(ctx, x, weight, bias, master):
        ctx.save_for_backward(x, weight, master)
        return (_rounded_rows(x) @ _rounded_rows(master).t() + bias).bfloat16()

    @staticmethod
    def backward(ctx, grad):
        x, weight, master = ctx.saved_tensors
        rounded = _rounded_rows(master)
        if torch.is_grad_enabled():  # With `create_graph`, the gradient is not quantized.
            grad_x = grad @ (weight - weight.detach() + rounded.bfloat16())
        else:  # The weight's scales are folded into the gradient before that is rounded.
            scales = _row_scales(master)
            grad_x = _rounded_rows(grad / scales.t()) @ (rounded * scales)
        grad_weight = _rounded_rows(grad.t()) @ _rounded_rows(x.t()).t()
        return grad_x.bfloat16(), grad_weight.bfloat16(), grad.sum(0), None


def with_rowwise_experts(model, only_weights=False):
    """A bf16 copy of `model`, whose `experts` do rowwise fp8 in a loop of plain PyTorch.

    With `only_weights`, they keep their own code, and their weights are rounded to fp8.
    """
    result = copy.deepcopy(model).bfloat16()
    for name, weight in result.experts.named_parameters():
        if only_weights and name.endswith("_proj"):
            weight.data.copy_(_rounded_rows(weight.flatten(0, 1)).view(weight.shape))
    if not only_weights:
        result.experts.forward = partial(_rowwise_experts, result.experts)
    return result


def _rowwise_experts(module, x, top_k_index, top_k_weights):
    first = "gate_up_proj" if module.has_gate else "up_proj"
    activate = module._apply_gate if module.has_gate else module.act_fn
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in top_k_index.unique().tolist():
        tokens, slots = (top_k_index == expert).nonzero(as_tuple=True)
        shares = top_k_weights[tokens, slots, None]
        weights = [getattr(module, name)[expert] for name in (first, "down_proj")]
        biases = [0, 0]
        if module.has_bias:
            biases = [getattr(module, f"{name}_bias")[expert] for name in (first, "down_proj")]
        hidden = _OneExpert.apply(x[tokens], weights[0], module.is_transposed).float() + biases[0]
        product = (shares * activate(hidden)).bfloat16()
        rows = _OneExpert.apply(product, weights[1], module.is_transposed) + shares * biases[1]
        output = output.index_add(0, tokens, rows)
    return output.bfloat16()


def _by_rounded(x, weight, transpose):
    """x @ weight, or x @ weight.T, in fp8 with a scale for each row of `x` and of `weight`."""
    rounded = _rounded_rows(weight)
    if transpose:
        return (_rounded_rows(x) @ rounded.t()).bfloat16()
    scales = _row_scales(weight)  # They lie along the contraction, so `x` takes them.
    return (_rounded_rows(x / scales.t()) @ (rounded * scales)).bfloat16()


class _OneExpert(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, inputs_first):
        ctx.save_for_backward(x, weight)
        ctx.inputs_first = inputs_first
        return _by_rounded(x, weight, transpose=not inputs_first)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad_weight = (_rounded_rows(grad.t()) @ _rounded_rows(x.t()).t()).bfloat16()
        grad_x = _by_rounded(grad, weight, transpose=ctx.inputs_first)
        return grad_x, grad_weight.t() if ctx.inputs_first else grad_weight, None
