"""The three fp8 matmuls of `linear_math`, for several layers that have the same input.

Stacked weights are one matrix, so each matmul is one launch: see Note [Stacked fp8 weights] in
format.py. Any others are multiplied one at a time. Their scales may split the output's gradient at
other columns than those of one quantized matrix would, so they take that gradient in bf16.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tsharded._compat import _autograd
from tsharded.fp8 import linear_math
from tsharded.fp8.activations import scales_to_fold
from tsharded.fp8.weight import Fp8Stack, Fp8Weight, Fp8WeightData, fp8_data_of
from tsharded_kernels.fp8.emit import Fp8Operand, Fp8Request, Operand
from tsharded_kernels.fp8.quantize import QUANTIZE
from tsharded_kernels.fp8.scaled_tensor import SIDE, Quantized, ScaleGranularity
from tsharded_kernels.registry import KernelSet


class _Member(NamedTuple):
    data: Fp8WeightData
    columns: slice  # Of the joint output.


class Fp8Matmuls:
    """Multiplies by the gathered fp8 weights of `nn.Linear` layers. There must be some tokens."""

    def __init__(self, weights: Sequence[Fp8Weight], kernels: KernelSet) -> None:
        datas = [fp8_data_of(weight) for weight in weights]
        specs = [data.spec for data in datas]
        edges = pairwise(accumulate((spec.out_features for spec in specs), initial=0))
        pairs = zip(datas, edges, strict=True)
        self._members = [_Member(data, slice(*edge)) for data, edge in pairs]
        self._kernels = kernels
        self._quantizer = specs[0].quantizer
        self._recipe = self._quantizer.recipe
        self._inputs = weights[0].shape[1]

        self._whole: Fp8WeightData | None = None  # All the weights as one matrix, if they are one.
        stack = datas[0].stack
        if len(datas) == 1:
            self._whole = datas[0]
        elif stack is not None and stack.specs == specs:
            self._whole = stack

    def input_request(self, plain: bool, transposed: bool, rebuild_follows: bool) -> Fp8Request:
        quantizer = self._quantizer
        request = Fp8Request(quantizer.granularity, quantizer.scaling, plain, transposed)
        return request._replace(rebuild_follows=rebuild_follows)

    def grad_request(self, plain: bool, transposed: bool) -> Fp8Request | None:
        if self._whole is None or not (plain or transposed):
            return None
        weight = self._for_backward(self._whole) if plain else None
        return self._grad_request(weight, transposed)

    def forward(self, x: Operand, tokens: int, bias: Tensor | None) -> Tensor:
        for member in self._members:
            member.data.spec.note_forward(in_stack=isinstance(self._whole, Fp8Stack))
        if isinstance(x, Tensor):
            request = self.input_request(True, False, rebuild_follows=False)
            x = self._quantize("input", x, request, self._members)
        plain = x.plain
        assert plain is not None

        def multiply(data: Fp8WeightData, bias: Tensor | None) -> Tensor:
            # A recomputation may find the weight in another layout than forward did.
            with _autograd.unseen_by_checkpoints():
                weight = self._filled(data).for_forward(self._kernels)
            return linear_math.output(self._recipe, plain, weight, bias, (tokens, len(weight.data)))

        if self._whole is not None:
            return multiply(self._whole, bias)
        outputs = [
            multiply(data, None if bias is None else bias[columns])
            for data, columns in self._members
        ]
        return torch.cat(outputs, dim=1)

    def input_gradient(self, grad: Operand, tokens: int) -> Tensor:
        def multiply(data: Fp8WeightData, grad: Operand, members: Sequence[_Member]) -> Tensor:
            weight = self._for_backward(data)
            if isinstance(grad, Tensor):
                grad = self._quantize("gradient", grad, self._grad_request(weight, False), members)
            assert grad.plain is not None
            shape = (tokens, self._inputs)
            return linear_math.input_gradient(self._recipe, grad.plain, weight, shape)

        if self._whole is not None:
            return multiply(self._whole, grad, self._members)
        assert isinstance(grad, Tensor)
        terms = [multiply(data, grad[:, cols], [_alone(data)]) for data, cols in self._members]
        return torch.stack(terms).sum(0)

    def weight_gradients(
        self, grad: Operand, x: Operand, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        if isinstance(x, Tensor):
            x = self._quantize("input", x, self.input_request(False, True, False), [])
        x_transposed = x.transposed
        assert x_transposed is not None

        def multiply(grad: Quantized) -> Tensor:
            return linear_math.weight_gradient(self._recipe, grad, x_transposed, False)

        if self._whole is None:
            assert isinstance(grad, Tensor)
            return [
                multiply(self._transposed(grad[:, columns], [_alone(data)])) if is_needed else None
                for (data, columns), is_needed in zip(self._members, needed, strict=True)
            ]
        transposed = self._transposed(grad, self._members)
        if all(needed):
            product = multiply(transposed)
            return [product[member.columns] for member in self._members]
        return [
            multiply(_rows_of(transposed, member.columns)) if is_needed else None
            for member, is_needed in zip(self._members, needed, strict=True)
        ]

    def sample(self, kind: str, operand: Fp8Operand, unquantized: Callable[[], Operand]) -> None:
        """Tally a quantized "input" or "gradient" for `stats`, if that has asked for it."""
        _sample(kind, operand, unquantized, self._members)

    def _transposed(self, grad: Operand, members: Sequence[_Member]) -> Quantized:
        if isinstance(grad, Tensor):
            grad = self._quantize("gradient", grad, self._grad_request(None, True), members)
        assert grad.transposed is not None
        return grad.transposed

    def _quantize(
        self, kind: str, matrix: Tensor, request: Fp8Request, members: Sequence[_Member]
    ) -> Fp8Operand:
        operand = self._kernels[QUANTIZE](matrix.contiguous(), request)
        _sample(kind, operand, lambda: matrix, members)
        return operand

    def _grad_request(self, weight: Quantized | None, transposed: bool) -> Fp8Request:
        """Ask for the plain layout too, if given the `weight` that it will multiply."""
        quantizer = self._quantizer
        plain = weight is not None
        fold = None if weight is None else scales_to_fold(weight)
        return Fp8Request(quantizer.granularity, quantizer.grad_scaling, plain, transposed, fold)

    def _for_backward(self, data: Fp8WeightData) -> Quantized:
        return self._filled(data).for_backward(self._kernels)

    def _filled(self, data: Fp8WeightData) -> Fp8WeightData:
        if isinstance(data, Fp8Stack):
            data.fill_from([member.data for member in self._members])
        return data


def _alone(data: Fp8WeightData) -> _Member:
    """Describe a weight for a matrix that has only its columns."""
    return _Member(data, slice(0, data.spec.out_features))


def _sample(
    kind: str, operand: Fp8Operand, unquantized: Callable[[], Operand], members: Sequence[_Member]
) -> None:
    wanting = [member for member in members if kind in member.data.spec.samples.wanted]
    if not wanting:
        return
    with _autograd.unseen_by_checkpoints():  # A recomputation takes no sample.
        values = unquantized()
        assert isinstance(values, Tensor)
        if not len(values):
            return
        for data, own_columns in wanting:
            columns = own_columns if kind == "gradient" else slice(0, values.shape[1])
            plain = operand.plain and _columns_of(operand.plain, columns)
            transposed = operand.transposed and _rows_of(operand.transposed, columns)
            data.spec.samples.take(kind, values[:, columns], plain, transposed)


def _rows_of(matrix: Quantized, rows: slice) -> Quantized:
    """Return some rows of a quantized activation, as a matmul can take them."""
    scales = matrix.scales
    if matrix.granularity is ScaleGranularity.ROW:
        scales = scales[rows]
    elif matrix.granularity is ScaleGranularity.BLOCK_1x128:
        # cuBLAS reads these in column-major order, with no gaps.
        scales = scales[rows].t().clone(memory_format=torch.contiguous_format).t()
    return Quantized(matrix.data[rows], scales, matrix.granularity)


def _columns_of(matrix: Quantized, columns: slice) -> Quantized:
    """Return some columns of a quantized activation. They start at the edge of a block."""
    scales = matrix.scales
    if matrix.granularity is ScaleGranularity.BLOCK_1x128:
        scales = scales[:, columns.start // SIDE : -(-columns.stop // SIDE)]
    return Quantized(matrix.data[:, columns], scales, matrix.granularity)
