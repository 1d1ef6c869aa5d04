"""Keys and values kept between the steps of generation."""

from torch import Tensor


class KVCache:
    def __init__(self, capacity: int) -> None:
        self.length = 0  # the tokens of earlier passes
        self._capacity = capacity
        self._stores: dict[int, list[Tensor]] = {}

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the new tokens' [rows, kv_heads, length, head_width]; returns all so far."""
        rows, heads, added, width = keys.shape
        if layer not in self._stores:
            self._stores[layer] = [
                new.new_empty(rows, heads, self._capacity, width) for new in (keys, values)
            ]
        stores, stop = self._stores[layer], self.length + added
        for store, new in zip(stores, (keys, values), strict=True):
            store[:, :, self.length : stop] = new
        return stores[0][:, :, :stop], stores[1][:, :, :stop]
