import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

SAMPLE = str(Path(__file__).parents[2] / "examples" / "nonzero.py")


@pytest.fixture
def sample(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SAMPLE, *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(SAMPLE, run_name="__main__")
        return stop.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("options", "indices"),
    [([], "0 1\n1 0\n1 2\n"), (["--columnOrder", "--fp16"], "0 1 1\n1 0 2\n")],
)
def test_it_prints_the_indices_and_passes(sample, device, tmp_path, options, indices):
    Image.fromarray(np.uint8([[0, 1, 0], [255, 0, 51]])).save(tmp_path / "3.pgm")
    status, out = sample("--datadir", tmp_path, "--digit", 3, "--device", device, *options)
    assert status == 0
    assert out.endswith(f"1.0  .  0.2\nOutput (3 non-zero elements):\n{indices}PASSED\n")


def test_it_fails_on_wrong_indices_or_without_images(sample, tmp_path, monkeypatch):
    assert sample("--datadir", tmp_path) == (1, "FAILED\n")
    assert sample("--digit", 0)[0] == 0
    monkeypatch.setattr(np, "argwhere", lambda image: np.transpose(np.nonzero(image))[::-1])
    status, out = sample("--digit", 0)
    assert (status, out.splitlines()[-1]) == (1, "FAILED")
