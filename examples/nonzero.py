"""A network of one NonZero node, run on an MNIST digit and verified, like NVIDIA's sample."""

import argparse
import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import ferrule


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-d",
        "--datadir",
        type=Path,
        default=Path(__file__).parent / "digits" / "images",
        help="a folder that holds 0.pgm to 9.pgm",
    )
    parser.add_argument("--digit", type=int, choices=range(10), help="by default a random one")
    parser.add_argument("--columnOrder", action="store_true", help="give 2 x K, and not K x 2")
    parser.add_argument("--fp16", action="store_true", help="pass the image as float16")
    parser.add_argument("--device", default="auto", help="cpu, cuda or auto")
    parser.add_argument("--tensorrt", action="store_true", help="build and run it with TensorRT")
    return parser.parse_args()


def run_in_engine(image, row_order, device):
    network = ferrule.Network()
    creator = ferrule.registry.find("NonZeroPlugin", "1", "ferrule")
    plugin = creator.create({"rowOrder": int(row_order)})
    indices, count = network.add_plugin(plugin, network.add_input("X", image.dtype, image.shape))
    network.add_output("indices", indices)
    network.add_output("count", count)
    engine = ferrule.build(network, device=device)
    print(f"Running on {engine.device}")
    results = engine.context().run({"X": image})
    return results["indices"], int(results["count"])


def run_in_tensorrt(image, row_order):
    import with_tensorrt
    from with_tensorrt import trt

    from ferrule.hosts.tensorrt import add_plugin

    network = with_tensorrt.new_network()
    x = network.add_input("X", getattr(trt, image.dtype.name), image.shape)
    creator = ferrule.registry.find("NonZeroPlugin", "1", "ferrule")
    layer = add_plugin(network, creator.create({"rowOrder": int(row_order)}), [x])
    for position, name in enumerate(("indices", "count")):
        layer.get_output(position).name = name
        network.mark_output(layer.get_output(position))
    print(f"Running in TensorRT {trt.__version__}")
    results = with_tensorrt.run(network, {"X": image})
    count = int(results["count"][0])
    return results["indices"][: 2 * count].reshape((count, 2) if row_order else (2, count)), count


def main():
    arguments = parse_arguments()
    digit = random.randrange(10) if arguments.digit is None else arguments.digit
    try:
        with Image.open(arguments.datadir / f"{digit}.pgm") as file:
            image = np.asarray(file.convert("L")) / 255
        image = image.astype("float16" if arguments.fp16 else "float32")
        if arguments.tensorrt:
            indices, count = run_in_tensorrt(image, not arguments.columnOrder)
        else:
            indices, count = run_in_engine(image, not arguments.columnOrder, arguments.device)
    except (ferrule.FerruleError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return False

    print(f"Input ({digit}.pgm, {image.dtype}):")
    for row in image:
        print(" ".join(f"{value:.1f}" if value else " . " for value in row))
    print(f"Output ({count} non-zero elements):")
    for row in indices:
        print(*row)
    expected = np.argwhere(image)
    return count == len(expected) and np.array_equal(
        indices, expected.T if arguments.columnOrder else expected
    )


if __name__ == "__main__":
    passed = main()
    print("PASSED" if passed else "FAILED")
    sys.exit(0 if passed else 1)
