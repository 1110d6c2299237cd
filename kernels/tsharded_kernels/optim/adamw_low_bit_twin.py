"""The twin of `small.adamw`, which is also what updates offloaded masters."""

from collections.abc import Iterator

import torch

from tsharded_kernels.chunks import chunks
from tsharded_kernels.optim.bf16_correction import add_and_split_twin, join_twin
from tsharded_kernels.optim.moments_8bit import GROUP, decode_twin, encode_twin
from tsharded_kernels.optim.operands import CORRECTION, Hyperparams, Operands
from tsharded_kernels.optim.rounding_noise import noise_twin

Tensors = dict[str, torch.Tensor]  # Of one parameter, by their names in its state.


def small_adamw_twin(
    operands: Operands, settings: Hyperparams, factor: torch.Tensor, skip: torch.Tensor
) -> None:
    skipped = skip != 0
    for i, step in enumerate(operands.steps):
        step += ~skipped
        first, second = (1 - beta ** step.double() for beta in (settings.beta1, settings.beta2))
        step_size = torch.full_like(step, settings.lr) / first.float()
        scalars = (factor, step, step_size, 1 / second.float().sqrt())
        tensors = {"param": operands.params[i], "grad": operands.grads[i]}
        tensors |= {name: column[i] for name, column in operands.state.items()}
        for start, old in _pieces(tensors, by_rows=operands.form.coded):
            start, shape = operands.firsts[i] + start, old["param"].shape
            index = torch.arange(start, start + shape.numel(), device=step.device).view(shape)
            for name, new in _updated(old, index, settings, *scalars).items():
                torch.where(skipped, old[name], new, out=old[name])


def recode(source: Tensors, target: Tensors) -> None:
    """Fill the moments in `target` from those in `source`. One of them has codes, and one not."""
    for _, piece in _pieces(source | target, by_rows=True):
        avg, square = _moments({name: piece[name] for name in source})
        if "exp_avg" in target:
            new = {"exp_avg": avg, "exp_avg_sq": square}
        else:
            nearest = avg.new_full((), -(2**31), dtype=torch.int32)
            new = _codes(avg, square.sqrt(), nearest, nearest)
        for name, values in new.items():
            piece[name].copy_(values)


def _pieces(tensors: Tensors, by_rows: bool) -> Iterator[tuple[int, Tensors]]:
    """Matrices, and the index of their first element. The first tensor must not be of scales."""
    leader = next(iter(tensors.values()))
    if not leader.numel():
        return
    rows = len(leader) if by_rows else 1
    matrices = {name: tensor.view(rows, -1) for name, tensor in tensors.items()}
    for down, across in chunks(leader.view(rows, -1)):
        groups = slice(across.start // GROUP.value, -(-across.stop // GROUP.value))
        piece = {
            name: matrix[down, groups if name.endswith("_scales") else across]
            for name, matrix in matrices.items()
        }
        yield down.start * (leader.numel() // rows) + across.start, piece


def _moments(state: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    if "exp_avg" in state:
        return state["exp_avg"], state["exp_avg_sq"]
    avg = decode_twin(state["exp_avg_codes"], state["exp_avg_scales"], signed=True)
    root = decode_twin(state["exp_avg_sq_codes"], state["exp_avg_sq_scales"], signed=False)
    return avg, root * root


def _codes(
    avg: torch.Tensor, root: torch.Tensor, for_avg: torch.Tensor, for_root: torch.Tensor
) -> Tensors:
    new = {}
    new["exp_avg_codes"], new["exp_avg_scales"] = encode_twin(avg, for_avg, signed=True)
    new["exp_avg_sq_codes"], new["exp_avg_sq_scales"] = encode_twin(root, for_root, signed=False)
    return new


def _updated(
    old: Tensors,
    index: torch.Tensor,
    settings: Hyperparams,
    factor: torch.Tensor,
    step: torch.Tensor,
    step_size: torch.Tensor,
    unbias: torch.Tensor,
) -> Tensors:
    lr, beta1, beta2, eps, weight_decay = settings
    param = join_twin(old["param"], old[CORRECTION]) if CORRECTION in old else old["param"]
    grad = old["grad"].float() * factor
    avg, square = _moments(old)
    avg = avg * beta1 + grad * (1 - beta1)
    square = square * beta2 + grad * grad * (1 - beta2)
    root = square.sqrt()
    change = param * (-lr * weight_decay) - avg / (root * unbias + eps) * step_size

    for_param, for_avg, for_root = noise_twin(index, step)
    if "exp_avg" in old:
        new = {"exp_avg": avg, "exp_avg_sq": square}
    else:
        new = _codes(avg, root, for_avg, for_root)
    if CORRECTION in old:
        new["param"], new[CORRECTION] = add_and_split_twin(param, change, for_param)
    else:
        new["param"] = param + change
    return new
