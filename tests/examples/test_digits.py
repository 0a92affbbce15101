import json
from pathlib import Path

import numpy as np
import onnx
from command_line import ferrule_command
from onnx import numpy_helper
from PIL import Image

import ferrule

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
MODEL = [DIGITS / "digits.onnx", "--plugins", DIGITS / "plugins.py"]


def scores_by_numpy(images):
    graph = onnx.load(DIGITS / "digits.onnx").graph
    biases = {each.name: numpy_helper.to_array(each) for each in graph.initializer}

    def dense(x, node):
        fields = {each.name: each.t for each in node.attribute}
        codes, scales = (numpy_helper.to_array(fields[name]) for name in ("weight", "scales"))
        return x @ codes.reshape(len(scales), -1).T * scales + biases[node.input[1]]

    hidden = dense(images.astype(np.float64), graph.node[1])
    return dense(hidden / (1 + np.exp(-hidden)), graph.node[3])


def test_all_ten_digits_are_read(device):
    files = [Image.open(DIGITS / "images" / f"{digit}.pgm") for digit in range(10)]
    images = (np.reshape(files, (10, 784)) / 255).astype(np.float32)
    ferrule.load(DIGITS / "plugins.py")
    network = ferrule.Network.from_onnx(DIGITS / "digits.onnx")
    engine = ferrule.build(network, {"batch": (1, 10, 10)}, device=device, time_tactics=False)
    results = engine.context().run({"image": images})
    np.testing.assert_array_equal(results["indices"], np.argwhere(images))
    assert results["count"] == np.count_nonzero(images)
    np.testing.assert_allclose(results["scores"], scores_by_numpy(images), atol=1e-3)
    assert results["digit"].tolist() == list(range(10))


def test_the_demo(device, tmp_path):
    image, report = DIGITS / "images" / "7.pgm", tmp_path / "report.json"
    status, out, err = ferrule_command(
        "run", *MODEL, "--input", f"image={image}", "--device", device, "--report", report
    )
    assert (status, err) == (0, "")
    assert out.startswith(f"Ran on {device}")
    assert out.endswith("digit: int32 [1] = [7]\n")
    count = json.loads(report.read_text())["outputs"]["count"]["values"]
    assert count == np.count_nonzero(Image.open(image))
