"""Keys and values kept between the steps of generation."""

from torch import Tensor


class LayerCache:
    def __init__(self, capacity: int) -> None:
        self.length = 0
        self._capacity = capacity
        self._stores: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the new tokens' [rows, kv_heads, length, head_width]; returns all so far."""
        rows, heads, added, width = keys.shape
        if not self._stores:
            self._stores = [
                new.new_empty(rows, heads, self._capacity, width) for new in (keys, values)
            ]
        start, self.length = self.length, self.length + added
        for store, new in zip(self._stores, (keys, values), strict=True):
            store[:, :, start : self.length] = new
        return self._stores[0][:, :, : self.length], self._stores[1][:, :, : self.length]
