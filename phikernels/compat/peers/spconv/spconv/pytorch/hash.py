"""A map from integer keys to values, on any device."""

import torch

from phikernels.compat.absent import missing_names


class HashTable:
    """Keeps its keys sorted, so it needs no `max_size`. A key that is inserted again keeps its first value."""

    def __init__(
        self, device: torch.device, key_dtype: torch.dtype, value_dtype: torch.dtype, max_size: int = -1
    ) -> None:
        self.is_cpu, self.key_dtype, self.value_dtype = torch.device(device).type == "cpu", key_dtype, value_dtype
        self.key_itemsize, self.value_itemsize = key_dtype.itemsize, value_dtype.itemsize
        self.keys_data = torch.empty(0, dtype=key_dtype, device=device)
        self.values_data = torch.empty(0, dtype=value_dtype, device=device)

    def insert(self, keys: torch.Tensor, values: torch.Tensor | None = None) -> None:
        values = self.values_data.new_zeros(len(keys)) if values is None else values.to(self.value_dtype)
        ordered, order = torch.sort(torch.cat([self.keys_data, keys.to(self.key_dtype)]), stable=True)
        self.keys_data, counts = torch.unique_consecutive(ordered, return_counts=True)
        self.values_data = torch.cat([self.values_data, values])[order[counts.cumsum(0) - counts]]

    def _find(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the positions of the keys that are present, and which those are."""
        first, past = (torch.searchsorted(self.keys_data, keys.contiguous(), right=right) for right in (False, True))
        return first[past > first], past > first

    def query(self, keys: torch.Tensor, values: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the keys' values, written into `values` if that is given, and which keys are absent."""
        values = self.values_data.new_zeros(len(keys)) if values is None else values
        positions, is_present = self._find(keys)
        values[is_present] = self.values_data[positions]
        return values, ~is_present

    def insert_exist_keys(self, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Set the values of the keys that are present, and return 1 for each that is absent."""
        positions, is_present = self._find(keys)
        self.values_data[positions] = values[is_present].to(self.value_dtype)
        return (~is_present).to(torch.uint8)

    def assign_arange_(self) -> torch.Tensor:
        """Number the keys from 0, and return their count."""
        self.values_data = torch.arange(len(self.keys_data), dtype=self.value_dtype, device=self.keys_data.device)
        return self.items()[2]

    def items(self, max_size: int = -1) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        count = torch.tensor([len(self.keys_data)], device=self.keys_data.device)
        return self.keys_data.clone(), self.values_data.clone(), count


__getattr__ = missing_names(__name__)
