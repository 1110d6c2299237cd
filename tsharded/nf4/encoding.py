"""Which part of a weight a rank needs in order to make its NF4 records."""

import math

import torch

from tsharded.shards.encoded import Encoding
from tsharded_kernels.nf4.records import (
    RECORD_BYTES,
    RECORD_SIZE,
    dequantize,
    quantize,
    records_for,
)


class Nf4Encoding(Encoding):
    """The weight is flattened as [outputs, inputs], even if its layer holds the transpose.

    So its blocks are those of bitsandbytes, which turns GPT-2's layers into `nn.Linear` first.
    """

    option = "Precision(frozen='nf4')"

    def __init__(self, path: str, shape: tuple[int, ...], inputs_first: bool) -> None:
        self.path = path
        self.shape = shape
        self.inputs_first = inputs_first
        self.stored_shape = (records_for(math.prod(shape)), RECORD_BYTES)
        self.name = f"nf4 of shape {list(shape)}{', transposed' if inputs_first else ''}"
        self._outputs, self._inputs = shape[::-1] if inputs_first else shape

    def source_slices(self, rows: slice) -> tuple[slice, ...]:
        """Records may start and end within an output, so neighbouring ranks may both read one."""
        start, stop = self._elements(rows)
        outputs = slice(start // self._inputs, -(-stop // self._inputs))
        inputs = slice(0, self._inputs)
        return (inputs, outputs) if self.inputs_first else (outputs, inputs)

    def encode(self, source: torch.Tensor, rows: slice, device: torch.device) -> torch.Tensor:
        start, stop = self._elements(rows)
        flat = (source.t() if self.inputs_first else source).reshape(-1)
        skipped = start % self._inputs
        return quantize(flat[skipped : skipped + stop - start], device)

    def decode(self, stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        weight = stored.new_empty((self._outputs, self._inputs), dtype=dtype)
        dequantize(stored, weight.view(-1))
        return weight.t().contiguous() if self.inputs_first else weight

    def _elements(self, records: slice) -> tuple[int, int]:
        """Return where some records start and stop in the flattened weight."""
        total = self._outputs * self._inputs
        return min(records.start * RECORD_SIZE, total), min(records.stop * RECORD_SIZE, total)
