"""Makes a Trainer's accelerator count the neighbours of context parallelism as one process.

They are then dealt the same batches, and whatever is gathered holds each batch once. accelerate's
own `parallelism_config` would also split the sequences, which the model does here.
"""

from dataclasses import asdict
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter, prepare_data_loader
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader, IterableDataset

from tsharded.pytree import items_of


class SharedBatches:
    """Stands in front of some methods of one accelerator."""

    def __init__(self, accelerator: Accelerator, neighbours: int) -> None:
        self._accelerator = accelerator
        self._neighbours = neighbours
        self._groups = accelerator.num_processes // neighbours

    def install(self) -> None:
        vars(self._accelerator).update(
            prepare_data_loader=self._prepare_data_loader,
            gather=self._gather,
            gather_for_metrics=self._gather_for_metrics,
        )

    def _prepare_data_loader(
        self, loader: DataLoader[Any], device_placement: bool | None = None
    ) -> DataLoader[Any]:
        if isinstance(loader, DataLoaderAdapter):  # It has been prepared.
            return loader
        accelerator = self._accelerator
        config = accelerator.dataloader_config
        is_stream = isinstance(loader.dataset, IterableDataset)
        if is_stream if config.dispatch_batches is None else config.dispatch_batches:
            raise ValueError(
                f"context_parallel={self._neighbours} needs the same batch on neighbouring ranks, "
                "but dispatch_batches, which an IterableDataset turns on, gives each its own. Pass "
                "TrainingArguments(accelerator_config={'dispatch_batches': False})."
            )
        return prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=self._groups,
            process_index=accelerator.process_index // self._neighbours,
            put_on_device=device_placement is not False and accelerator.device_placement,
            rng_types=list(accelerator.rng_types),
            **asdict(config) | {"dispatch_batches": False},
        )

    def _gather(self, tensors: Any) -> Any:
        return recursively_apply(
            self._of_first_neighbours, Accelerator.gather(self._accelerator, tensors)
        )

    def _of_first_neighbours(self, gathered: torch.Tensor) -> torch.Tensor:
        rows = len(gathered) // self._accelerator.num_processes
        return gathered.unflatten(0, (self._groups, self._neighbours, rows))[:, 0].flatten(0, 1)

    def _gather_for_metrics(self, values: Any, use_gather_object: bool = False) -> Any:
        """Tensors go through `_gather`. Of other objects, the ranks' lists are joined."""
        as_objects = use_gather_object or not _has_only_tensors(values)
        if as_objects and self._accelerator.process_index % self._neighbours:
            values = []
        return Accelerator.gather_for_metrics(self._accelerator, values, as_objects)


def _has_only_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(_has_only_tensors(item) for _, item in items_of(value)[0])
    return isinstance(value, torch.Tensor)
