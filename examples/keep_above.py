import ferrule
from ferrule.primitives import compact


@ferrule.plugin(namespace="acme")
class KeepAbove:
    threshold: float = 0.0

    def outputs(self, x):
        count = ferrule.size_tensor(upper=x.size)
        return ferrule.TensorSpec((count,), x.dtype), count

    def enqueue(self, x, values, count):
        def emit(position, i):
            values[position] = x.view(-1)[i]

        compact(x.size, lambda i: x.view(-1)[i] > self.threshold, emit, count)

    def reference(self, x):
        return x[x > self.threshold], (x > self.threshold).sum()
