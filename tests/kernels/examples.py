"""Arguments for each operation, as training usually calls it.

Every registered operation needs a generator here, under its own name. With those arguments its
cost is checked against counted traffic, and its kernels are compiled and their machine code read.
"""

import importlib
import pkgutil

import torch

import tsharded_kernels
from perf.jobs import SETTINGS, fresh_operands
from tsharded.runtime.layout import pack
from tsharded_kernels.experts.gate import Gate
from tsharded_kernels.experts.sort import SORT_PAIRS
from tsharded_kernels.fp8.emit import Fp8Request
from tsharded_kernels.fp8.quantize_groups import GroupedRows
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.fsdp.cast_pack import CastPackSpec
from tsharded_kernels.fsdp.grad_sum import GradSumSpec
from tsharded_kernels.fused.cross_entropy import LogitTransform
from tsharded_kernels.fused.gated import Activation
from tsharded_kernels.fused.gated_backward import Wanted
from tsharded_kernels.fused.heads import Angles, HeadNorms, Heads
from tsharded_kernels.fused.norm import Norm, NormSpec, NormStats
from tsharded_kernels.fused.rotary_backward import NormInputs
from tsharded_kernels.launch import Kernel
from tsharded_kernels.nf4.records import RECORD_BYTES, records_for
from tsharded_kernels.optim.operands import StateFormat
from tsharded_kernels.registry import OPERATIONS

CPU = torch.device("cpu")
WORLD = 8
NOT_STREAMING = {"_count_step", "_norm_param_grads", "_scales", "_count_pairs", "_place_pairs"}
SHAPES = [(128, 128), (64, 128)]


def _modules():
    found = pkgutil.walk_packages(tsharded_kernels.__path__, "tsharded_kernels.")
    return [importlib.import_module(module.name) for module in found]


def all_kernels():
    values = [value for module in _modules() for value in vars(module).values()]
    return {value.name: value for value in values if isinstance(value, Kernel)}


def all_operations():
    _modules()
    return OPERATIONS


def arguments_for(operation):
    assert operation.name in globals(), f"{__file__} needs a function called {operation.name}"
    return list(globals()[operation.name]())


def _tensors(dtype=torch.float32):
    return [torch.ones(shape, dtype=dtype) for shape in SHAPES]


def _layout(itemsize, world):
    """The spans of `SHAPES`, and a buffer of bytes for them."""
    layout = pack(tuple((shape, itemsize) for shape in SHAPES), world)
    return layout.spans, torch.zeros(world, layout.size, dtype=torch.uint8)


def cast_pack():
    spans, buffer = _layout(2, 1)
    yield CastPackSpec([torch.bfloat16] * 2, spans), _tensors(), [buffer[0]] * 2


def unflatten():
    spans, buffer = _layout(2, 2)
    yield [buffer] * 2, spans, _tensors(torch.bfloat16)


def expand_nf4():
    layout = pack(tuple(((records_for(each.numel()), RECORD_BYTES), 1) for each in _tensors()), 2)
    buffer = torch.zeros(2, layout.size, dtype=torch.uint8)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        yield [buffer] * 2, layout.spans, _tensors(dtype)


def grad_pack():
    spans, buffer = _layout(4, 2)
    yield _tensors(torch.bfloat16), spans, 0.5, buffer.view(torch.float32)


def grad_sum():
    received = [torch.ones(WORLD, *shape, dtype=torch.bfloat16) for shape in SHAPES]
    yield GradSumSpec(WORLD, 1 / WORLD), received, _tensors(), [True, False]


def cross_entropy():
    logits = torch.ones(2, 8208, dtype=torch.bfloat16)
    labels = torch.tensor([5, -100])
    yield logits, labels, torch.ones(2), LogitTransform(), -100
    yield logits[:, :8197], labels, torch.ones(2), LogitTransform(0.1, 30.0), -100


def sum_squares():
    yield _tensors(), CPU, []


def _step(form):
    return fresh_operands(_tensors(), _tensors(), form), SETTINGS, torch.ones(()), torch.zeros(())


def adamw():
    yield _step(StateFormat())


def adamw_low_bit():
    yield _step(StateFormat(corrected=True, coded=True))


def _scaling(dtype=torch.float8_e4m3fn, power_of_two=False):
    return Scaling(dtype, power_of_two, 1e-12)


def _weights():
    return [WeightShard(each, ScaleGranularity.TENSOR, 0, torch.ones(1, 1)) for each in _tensors()]


def shard_amax():
    yield _weights(), CPU


def scales():
    yield torch.ones(1000), torch.empty(1000), _scaling()


def quantize_pack():
    spans, buffer = _layout(1, 1)
    yield _weights(), spans, [buffer[0]] * 2


def unflatten_transposed():
    spans, buffer = _layout(1, 2)
    yield [buffer] * 2, spans, [torch.empty(shape[::-1], dtype=torch.uint8) for shape in SHAPES]


def quantize():
    matrix = torch.ones(256, 128, dtype=torch.bfloat16)
    yield matrix, Fp8Request(ScaleGranularity.TENSOR, _scaling(torch.float8_e5m2), True, False)
    yield matrix, Fp8Request(ScaleGranularity.ROW, _scaling(power_of_two=True), True, True)
    yield matrix, Fp8Request(ScaleGranularity.BLOCK_1x128, _scaling(power_of_two=True), True, True)


def quantize_groups():
    matrix = torch.ones(512, 256, dtype=torch.bfloat16)
    ends = torch.tensor([250, 512], dtype=torch.int32)
    pairs = torch.arange(512, dtype=torch.int32).view(-1, 2).t().flatten()
    tokens = GroupedRows(matrix[:256], ends, pairs)
    yield tokens, True, True, torch.ones(2, 256)
    yield tokens, True, False, None
    yield tokens, False, True, None
    yield GroupedRows(matrix, ends), True, True, None


def _gate_and_up():
    return torch.ones(128, 256, dtype=torch.bfloat16).chunk(2, dim=1)


def activate():
    yield *_gate_and_up(), Activation.SILU, None
    request = Fp8Request(ScaleGranularity.TENSOR, _scaling(), True, False)
    yield *_gate_and_up(), Activation.SILU, request


def activate_backward():
    gate, up = _gate_and_up()
    inputs = (gate.contiguous(), gate, up, Activation.SILU)
    yield *inputs, Wanted(product=True)
    tensorwise = Fp8Request(ScaleGranularity.TENSOR, _scaling(), True, True)
    amax = torch.ones(1).view(torch.int32)
    yield (
        *inputs,
        Wanted(tensorwise, True, tensorwise._replace(plain=False, amax=amax), column_sums=True),
    )
    blockwise = Fp8Request(ScaleGranularity.BLOCK_1x128, _scaling(power_of_two=True), True, True)
    yield *inputs, Wanted(blockwise, True, blockwise._replace(plain=False))


def _norm_input(tokens, width):
    """A matrix, its statistics and an RMSNorm. Rows of more than 8,192 are split."""
    x = torch.ones(tokens, width, dtype=torch.bfloat16)
    return x, NormStats(None, torch.ones(tokens)), Norm(NormSpec(False, 1e-5), x[0].clone())


def normalize():
    x, _, norm = _norm_input(16, 4096)
    yield x, x, 1.0, norm, None
    yield x, x, 1.0, norm, Fp8Request(ScaleGranularity.BLOCK_1x128, _scaling(), True, False)
    x, _, norm = _norm_input(32, 512)
    yield x, x, 1.0, norm, Fp8Request(ScaleGranularity.TENSOR, _scaling(), True, False)
    x, _, norm = _norm_input(2, 8320)
    yield x, x, 1.0, norm, None


def renormalize():
    request = Fp8Request(ScaleGranularity.BLOCK_1x128, _scaling(), False, True)
    yield *_norm_input(128, 128), request


def normalize_backward():
    for x, stats, norm in (_norm_input(4, 4096), _norm_input(144, 128), _norm_input(2, 8320)):
        yield x, x, stats, norm, x, (True, False), True


_HEADS = Heads(4, 1, 128)


def _angles():
    return Angles(*torch.ones(2, 1, 128, _HEADS.size, dtype=torch.bfloat16))


def _head_norms():
    return HeadNorms(*torch.ones(2, _HEADS.size, dtype=torch.bfloat16), 1e-6, 0.0)


def _product():
    return torch.ones(1, 128, _HEADS.width, dtype=torch.bfloat16)


def _head_gradients():
    return [torch.ones(1, count, 128, _HEADS.size, dtype=torch.bfloat16) for count in _HEADS.counts]


def rotary():
    yield _product(), _HEADS, _angles(), None
    yield _product(), _HEADS, _angles(), _head_norms()


def rotary_backward():
    yield _head_gradients(), _HEADS, _angles(), None, None
    yield _head_gradients(), _HEADS, _angles(), None, NormInputs(_head_norms(), _product(), True)


def rotary_backward_fp8():
    request = Fp8Request(ScaleGranularity.BLOCK_1x128, _scaling(power_of_two=True), True, True)
    yield _head_gradients(), _HEADS, _angles(), request, True


def _routed(width):
    """A sorting of 16 tokens with 8 experts each, its routing weights, its tokens and its rows."""
    sorting = SORT_PAIRS.twin(torch.arange(128).view(16, 8) % 16, 16)
    tokens, rows = (torch.ones(count, width, dtype=torch.bfloat16) for count in (16, 128))
    return sorting, torch.ones(16, 8), tokens, rows


def sort_pairs():
    yield torch.arange(1024).view(128, 8) % 128, 128


def spread_tokens():
    sorting, weights, tokens, _ = _routed(512)
    yield tokens, sorting, None
    yield tokens, sorting, weights


def combine_rows():
    sorting, weights, _, rows = _routed(512)
    yield rows, sorting, None
    yield rows, sorting, weights


def pair_dots():
    sorting, _, tokens, rows = _routed(512)
    yield tokens, rows, sorting


def clear_unused():
    yield torch.ones(16, 128, 128, dtype=torch.bfloat16), _routed(16)[0]


def gate_rows():
    sorting, weights, _, hidden = _routed(1024)
    yield hidden, None, sorting, weights, Gate(Activation.SILU)
    clamped = Gate(Activation.SILU, interleaved=True, limit=7.0, sharpness=1.702, offset=1.0)
    yield hidden, hidden[:16], sorting, weights, clamped


def gate_rows_backward():
    for hidden, *others in gate_rows():
        yield hidden[:, :512].contiguous(), hidden, *others, True
