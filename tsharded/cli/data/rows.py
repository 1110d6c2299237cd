"""How a row of tokens says where its examples begin, and which tokens are trained.

A row has `seq_len` + 1 *marked* tokens: int32 numbers with the token in their low bits, and flags
above those. The model reads all but the last and predicts all but the first. Plain text has no
flags, so all of it is trained, as one sequence.
"""

from dataclasses import dataclass

import torch

STARTS = 1 << 28  # The token is the first of an example, which sees nothing before it.
UNTRAINED = 1 << 29  # No loss is taken on predicting it.
PADDING = 1 << 30 | UNTRAINED  # It only fills its row, at the end.
TOKEN = STARTS - 1

IGNORED = -100  # The target that `cross_entropy` leaves out.


def is_trained(marked: torch.Tensor) -> torch.Tensor:
    return marked & UNTRAINED == 0


def is_padding(marked: torch.Tensor) -> torch.Tensor:
    return marked & PADDING == PADDING


@dataclass(frozen=True)
class Rows:
    """Some rows on the host, as a model takes them."""

    inputs: torch.Tensor
    targets: torch.Tensor
    lengths: list[list[int]]  # Of each row's examples. Any tokens after them are padding.

    @classmethod
    def of(cls, marked: torch.Tensor) -> "Rows":
        inputs = marked[:, :-1]
        targets = marked[:, 1:]
        starts = inputs & STARTS != 0
        starts[:, 0] = True
        example_numbers = starts.cumsum(1) - 1
        real = ~is_padding(inputs)
        return cls(
            inputs=(inputs & TOKEN).long(),
            targets=torch.where(is_trained(targets), targets & TOKEN, IGNORED).long(),
            lengths=[
                numbers[kept].bincount().tolist()
                for numbers, kept in zip(example_numbers, real, strict=True)
            ],
        )

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.lengths))

    @property
    def trained_tokens(self) -> int:
        return int((self.targets != IGNORED).sum())

    @property
    def are_packed(self) -> bool:
        """Whether some row has more than one example."""
        return any(len(lengths) > 1 for lengths in self.lengths)

    def untrained(self) -> "Rows":
        return Rows(self.inputs, torch.full_like(self.targets, IGNORED), self.lengths)

    def one_example_a_row(self) -> list["Rows"]:
        """Give each example a row of its own, in parts that are each no larger than these rows."""
        examples: list[tuple[torch.Tensor, torch.Tensor]] = []
        for inputs, targets, lengths in zip(self.inputs, self.targets, self.lengths, strict=True):
            end = sum(lengths)
            examples += zip(inputs[:end].split(lengths), targets[:end].split(lengths), strict=True)
        examples.sort(key=lambda example: -len(example[0]))
        pad = torch.nn.utils.rnn.pad_sequence
        parts = []
        while examples:
            count = self.inputs.numel() // len(examples[0][0])
            all_inputs, all_targets = map(list, zip(*examples[:count], strict=True))
            examples = examples[count:]
            parts.append(
                Rows(
                    pad(all_inputs, batch_first=True),
                    pad(all_targets, batch_first=True, padding_value=IGNORED),
                    [[len(each)] for each in all_inputs],
                )
            )
        return parts
