"""all-MiniLM-L6-v2 in plain ONNX Runtime on the CPU, before and after `ferrule quantize`.

It downloads the model (90 MB), and needs `pip install huggingface_hub tokenizers`.
"""

import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from timing import describe_machine, print_table, wall_times
from tokenizers import Tokenizer

from ferrule.runtime import devices

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FORMS = {
    "int8": ["--bits", "8"],
    "int8, int8 activations": ["--bits", "8", "--int8-activations"],
    "int4, groups of 32": ["--bits", "4", "--group-size", "32"],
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


def command(*arguments):
    subprocess.run(
        [sys.executable, "-m", "ferrule", *arguments], check=True, stdout=subprocess.DEVNULL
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


def compare(folder):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    sentences = [" ".join(pair) for pair in itertools.product(SUBJECTS, PREDICATES)]
    short, batch = encode(tokenizer, [SHORT_SENTENCE]), encode(tokenizer, sentences)
    original = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    sessions, sizes = {"float32": open_session(original)}, {"float32": original.stat().st_size}
    for number, (name, options) in enumerate(FORMS.items()):
        model, library = folder / f"{number}.onnx", folder / f"{number}.so"
        command("quantize", original, "-o", model, *options)
        platform = "--device", "cpu", "--arch", devices.target_of(devices.CPU).arch
        command("export", "--host", "onnxruntime", "--model", model, "-o", library, *platform)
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
