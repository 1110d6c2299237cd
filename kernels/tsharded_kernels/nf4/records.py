"""NF4, the 4-bit format of QLoRA, in plain PyTorch.

Note [NF4 records]
A weight is flattened and cut into *blocks* of 64 elements, which run on from one row into the next.
A block's *scale* is its largest magnitude. Each element has a 4-bit *code*, and stands for
`LEVELS[code] * scale`. Two codes share a byte, the first in its high half. All of that is as in
bitsandbytes, without its double quantization.

Four blocks make a *record*, and the last record is padded with zeros:

    | 128 bytes: the codes of 256 elements | 16 bytes: four fp32 scales |

So a weight is one tensor of bytes, [records, 144], which ranks can split between any two records.
Every record starts at a multiple of 16 bytes, as vector accesses need.
"""

import torch
import torch.nn.functional as F

from tsharded_kernels.chunks import chunks

BLOCK_SIZE = 64
RECORD_SIZE = 256  # In elements.
CODE_BYTES = RECORD_SIZE // 2
RECORD_BYTES = CODE_BYTES + 4 * RECORD_SIZE // BLOCK_SIZE

# Quantiles of a normal distribution, scaled to [-1, 1], as QLoRA defines them.
LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


def records_for(elements: int) -> int:
    return -(-elements // RECORD_SIZE)


def quantize(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Make the records of a vector of floats, on `device`. Each element gets its nearest level.

    It runs once for each weight, so it has no kernel. Every step is rounded as IEEE 754 prescribes,
    so all devices give the same bytes.
    """
    shape = (records_for(len(values)), RECORD_BYTES)
    records = torch.empty(shape, dtype=torch.uint8, device=device)
    levels = torch.tensor(LEVELS, dtype=torch.float32, device=device)
    midpoints = (levels[:-1] + levels[1:]) / 2
    for rows, _ in chunks(records):
        part = values[rows.start * RECORD_SIZE : rows.stop * RECORD_SIZE].to(device).float()
        blocks = F.pad(part, (0, -len(part) % RECORD_SIZE)).view(-1, BLOCK_SIZE)
        scales = blocks.abs().amax(dim=1, keepdim=True)
        inverses = scales.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()
        codes = torch.bucketize(blocks * inverses, midpoints, out_int32=True)
        pairs = codes.view(-1, CODE_BYTES, 2)
        records[rows, :CODE_BYTES] = pairs[..., 0] * 16 + pairs[..., 1]
        records[rows, CODE_BYTES:] = scales.view(len(pairs), -1).view(torch.uint8)
    return records


def dequantize(records: torch.Tensor, out: torch.Tensor) -> None:
    """Fill the vector `out` from its records. Each product is in fp32, and is rounded once."""
    levels = torch.tensor(LEVELS, dtype=torch.float32, device=records.device)
    levels_by_byte = torch.cartesian_prod(levels, levels)
    for rows, _ in chunks(records):
        codes = records[rows, :CODE_BYTES].int()
        scales = records[rows, CODE_BYTES:].contiguous().view(torch.float32)
        blocks = levels_by_byte.index_select(0, codes.view(-1)).view(-1, BLOCK_SIZE)
        values = (blocks * scales.view(-1, 1)).view(-1)
        target = out[rows.start * RECORD_SIZE : rows.stop * RECORD_SIZE]
        target.copy_(values[: len(target)])
