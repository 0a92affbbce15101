"""all-MiniLM-L6-v2 in plain ONNX Runtime on the CPU, before and after `ferrule quantize`.

It downloads the model (90 MB), and needs `pip install huggingface_hub tokenizers`. The samples for
calibration are from Python's own manual, as `pydoc` has it.
"""

import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from timing import describe_machine, print_table, wall_times
from tokenizers import Tokenizer

from ferrule.runtime import devices

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
INT4 = ["--bits", "4", "--group-size", "32"]
SAMPLES, SAMPLE_COUNT = "samples.npz", 512
FORMS = {
    "int8": ["--bits", "8"],
    "int8, int8 activations": ["--bits", "8", "--int8-activations"],
    "int4, groups of 32": INT4,
    "int4, groups of 32, clipped": [*INT4, "--clip"],
    "int4, groups of 32, calibrated": [*INT4, "--calibration", SAMPLES],
    "FP8": ["--format", "fp8"],
    "FP8, FP8 activations": ["--activations", "fp8"],
    "MXFP4": ["--format", "mxfp4"],
    "NVFP4": ["--format", "nvfp4"],
    "NVFP4, calibrated": ["--format", "nvfp4", "--calibration", SAMPLES],
}
SHORT_SENTENCE = "The weather is lovely today."
SUBJECTS = (
    "The night train to Vienna",
    "My neighbour's cat",
    "A rise in interest rates",
    "Photosynthesis",
    "The second movement of the symphony",
    "Version 3.2 of the firmware",
    "Her grandmother's recipe for plum jam",
    "The goalkeeper",
    "An unexpected court ruling",
    "Nobody",
)
PREDICATES = (
    "was late.",
    "surprised everyone at the meeting on Tuesday.",
    "depends on sunlight, water and a little luck.",
    "costs $1,250 a year, doesn't it?",
    "has been studied by historians since the nineteenth century, with few firm conclusions.",
    "made the children laugh!",
    "is not covered by the warranty.",
    "disappeared during the storm and turned up three days later in a village across the border.",
    "can cause headaches, nausea or dizziness.",
    "will be announced soon.",
)


def command(folder, *arguments):
    subprocess.run(
        [sys.executable, "-m", "ferrule", *arguments],
        cwd=folder,
        check=True,
        stdout=subprocess.DEVNULL,
    )


def open_session(model, library=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = devices.describe(devices.CPU).multiprocessors
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spares the next peer.
    if library:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])


def encode(tokenizer, sentences):
    encodings = tokenizer.encode_batch(sentences)
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.int64([getattr(each, field) for each in encodings])
        for name, field in names.items()
    }


def embed(session, inputs):
    """The tokens' mean, at unit length."""
    total = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def sentences_of_the_manual():
    text = " ".join(" ".join(topics.values()).split())
    usual = [f"{each}." for each in dict.fromkeys(text.split(". ")) if 20 < len(each) < 160]
    return usual[:: len(usual) // SAMPLE_COUNT][:SAMPLE_COUNT]


def compare(folder):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    sentences = [" ".join(pair) for pair in itertools.product(SUBJECTS, PREDICATES)]
    short, batch = encode(tokenizer, [SHORT_SENTENCE]), encode(tokenizer, sentences)
    np.savez(folder / SAMPLES, **encode(tokenizer, sentences_of_the_manual()))
    original = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    sessions, sizes = {"float32": open_session(original)}, {"float32": original.stat().st_size}
    for number, (name, options) in enumerate(FORMS.items()):
        model, library = folder / f"{number}.onnx", folder / f"{number}.so"
        command(folder, "quantize", original, "-o", model, *options)
        platform = "--device", "cpu", "--arch", devices.target_of(devices.CPU).arch
        command(
            folder, "export", "--host", "onnxruntime", "--model", model, "-o", library, *platform
        )
        sessions[name], sizes[name] = open_session(model, library), model.stat().st_size
    one, many = (
        wall_times({name: [partial(each.run, None, inputs)] for name, each in sessions.items()})
        for inputs in (short, encode(tokenizer, sentences[:16]))
    )
    expected = embed(sessions["float32"], batch)
    for name, session in sessions.items():
        cosines = (embed(session, batch) * expected).sum(axis=1)
        yield (
            name,
            sizes[name] / 1e6,
            f"{cosines.mean():.5f}",
            f"{cosines.min():.5f}",
            one[name] / 1000,
            many[name] / 1000,
        )


if __name__ == "__main__":
    print(f"{describe_machine('cpu')}, ONNX Runtime {onnxruntime.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(compare(Path(scratch)))
    print_table(
        (
            "Weights",
            "File, MB",
            "Mean cosine",
            "Least cosine",
            "One sentence, ms",
            "16 sentences, ms",
        ),
        rows,
    )
