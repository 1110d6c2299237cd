"""The three fp8 matmuls of one projection of all experts, which eager and compiled code share.

They are those of linear_math.py, for each expert and its own rows. The scales of a weight lie along
the contraction in one of the first two, where they are folded into the other operand.
"""

from torch import Tensor

from tsharded._compat import _autograd
from tsharded.fp8.activations import scales_to_fold
from tsharded.fp8.grouped_gemm import rows_by_weights, sum_over_rows
from tsharded.fp8.weight import Fp8WeightData
from tsharded_kernels.fp8.quantize_groups import QUANTIZE_GROUPS, GroupedPair, GroupedRows


def forward(rows: GroupedRows, weight: Fp8WeightData) -> Tensor:
    """Return each of `rows` times its expert's weight."""
    spec = weight.spec
    kernels = spec.quantizer.kernels
    spec.note_forward(in_stack=False)
    # A recomputation takes no sample, and may find the weight in another layout than forward did.
    with _autograd.unseen_by_checkpoints():
        operand = weight.for_forward(kernels)
        plain, _ = kernels[QUANTIZE_GROUPS](rows, True, False, scales_to_fold(operand))
        assert plain is not None
        spec.samples.take_grouped("input", rows, plain)
    return rows_by_weights(plain, operand, spec.quantizer.recipe.fast_accumulation)


def quantize_gradient(
    grad: GroupedRows, weight: Fp8WeightData, for_input: bool, for_weight: bool
) -> GroupedPair:
    """Return the plain layout for `input_gradient`, and the transposed for `weight_gradient`."""
    if not (for_input or for_weight):
        return None, None
    spec = weight.spec
    kernels = spec.quantizer.kernels
    fold = scales_to_fold(weight.for_backward(kernels)) if for_input else None
    plain, transposed = kernels[QUANTIZE_GROUPS](grad, for_input, for_weight, fold)
    if plain is not None:
        spec.samples.take_grouped("gradient", grad, plain)
    return plain, transposed


def input_gradient(grad: GroupedPair, weight: Fp8WeightData) -> Tensor:
    plain, _ = grad
    assert plain is not None
    return rows_by_weights(plain, weight.for_backward(weight.spec.quantizer.kernels))


def weight_gradient(grad: GroupedPair, rows: GroupedRows, weight: Fp8WeightData) -> Tensor:
    """Return the gradient in the weight's shape. That of an expert with no row is zero."""
    spec = weight.spec
    _, inputs = spec.quantizer.kernels[QUANTIZE_GROUPS](rows, False, True, None)
    _, outputs = grad
    assert inputs is not None
    assert outputs is not None
    return sum_over_rows(inputs, outputs) if spec.inputs_first else sum_over_rows(outputs, inputs)
