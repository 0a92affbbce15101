import numpy as np
import pytest

import ferrule
from ferrule.ops import nonzero_padded
from ferrule.ops.calls import reused


def test_a_plugin_is_made_once_for_each_call_that_cannot_reuse_one():
    made = []

    @reused("NonZeroPlugin")
    def plugin(creator, option):
        made.append(option)
        if option is None:
            raise ferrule.ArgumentError("refused")
        return len(made)

    assert [plugin(option) for option in (7, 7, np.array(7), np.array(7))] == [1, 1, 2, 3]
    with pytest.raises(ferrule.ArgumentError, match="refused"):
        plugin(None)
    assert len(made) == 4


def test_an_option_in_a_tensor_is_read_at_each_call():
    torch = pytest.importorskip("torch")
    x, fill = np.zeros(3, np.float32), torch.tensor(0)
    for value in (5, 6):
        assert nonzero_padded(x, 1, fill=fill.fill_(value))[0].item() == value
