import re

import numpy as np
from arrays import to_device, to_numpy
from hosts.tensorrt.support import HERE

import ferrule


def test_the_plugin_on_the_migration_page_keeps_its_legacy_names(tmp_path, device):
    page = (HERE.parents[2] / "docs" / "tensorrt-migration.md").read_text()
    (tmp_path / "gemm.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    ferrule.load(tmp_path / "gemm.py")
    fields = {"qweight": np.int8([1, 2, 3, -4, 5, 6]), "scales": [1, 0.5], "alphaValue": 2}
    plugin, x = (
        ferrule.registry.find("Int8Gemm_TRT", "1", "").create(fields),
        np.float16([[1, 1, 2]]),
    )
    assert (
        to_numpy(plugin(to_device(x, device))).tolist()
        == plugin.reference(x).tolist()
        == [[18, 13]]
    )
