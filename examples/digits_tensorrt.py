"""The digits network in TensorRT: export its plugins, parse its ONNX file, and read each digit."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import with_tensorrt
from PIL import Image
from with_tensorrt import trt

DIGITS = Path(__file__).parent / "digits"


def parse(library):
    if not trt.get_plugin_registry().load_library(str(library)):
        raise SystemExit(f"error: TensorRT could not load {library}")
    network = with_tensorrt.new_network()
    parser = trt.OnnxParser(network, with_tensorrt.LOGGER)
    if not parser.parse_from_file(str(DIGITS / "digits.onnx")):
        raise SystemExit(f"error: {parser.get_error(0)}")
    return network, parser  # The parser owns the network's weights.


def main():
    images = np.stack([np.ravel(Image.open(DIGITS / "images" / f"{d}.pgm")) for d in range(10)])
    images = (images / 255).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libdigits.so")
        export = ["export", DIGITS / "plugins.py", "--model", DIGITS / "digits.onnx"]
        subprocess.run(
            [sys.executable, "-m", "ferrule", *export, "--host", "tensorrt", "-o", library],
            check=True,
        )
        network, _parser = parse(library)
        results = with_tensorrt.run(network, {"image": images})
    digits, count = results["digit"][:10].tolist(), int(results["count"][0])
    print(f"Digits: {digits}\nInked pixels: {count}")
    indices = results["indices"][: 2 * count].reshape(count, 2)
    return digits == list(range(10)) and np.array_equal(indices, np.argwhere(images))


if __name__ == "__main__":
    passed = main()
    print("PASSED" if passed else "FAILED")
    sys.exit(0 if passed else 1)
