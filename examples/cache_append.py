"""Appends rows to a KV cache in place, so that a step costs the same however long the cache is."""

import numpy as np

import ferrule
from ferrule import lang as T


@ferrule.plugin(namespace="acme")
class CacheAppend:
    """Writes rows into a cache, from a position that only the device needs to know."""

    cache = ferrule.Input("float32", "float16", ndim=2, inplace=True)
    rows = ferrule.Input(like="cache", ndim=2)
    position = ferrule.Input("int32", ndim=1)

    def outputs(self, cache, rows, position):
        ferrule.require(
            rows.shape[1] == cache.shape[1], f"rows {rows.shape} do not fit the cache {cache.shape}"
        )
        ferrule.require(position.size == 1, "position holds one number")
        return cache

    def enqueue(self, cache, rows, position):
        for i in T.parallel(rows.size):
            start = position[0]
            assert 0 <= start <= cache.shape[0] - rows.shape[0], "the rows do not fit in the cache"
            row, column = divmod(i, rows.shape[1])
            cache[start + row, column] = rows[row, column]

    def reference(self, cache, rows, position):
        start = int(position[0])
        if not 0 <= start <= len(cache) - len(rows):
            raise ValueError("the rows do not fit in the cache")
        cache[start : start + len(rows)] = rows
        return cache

    @staticmethod
    def examples(rng):
        yield {}, (rng.random((8, 4), "f"), rng.random((2, 4), "f"), np.int32([3]))


if __name__ == "__main__":
    append, cache = CacheAppend(), np.zeros((4, 2), np.float32)
    for step in range(3):
        append(cache, np.full((1, 2), step + 1, np.float32), np.int32([step]))
    print(cache)
