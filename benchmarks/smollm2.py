"""SmolLM2-135M-Instruct on the CPU: perplexity, and tokens a second, before and after conversion.

It needs `pip install transformers`, and downloads the model. The text, opticks.txt, is the start of
Book I of Newton's Opticks (1730), in the public domain, as transcribed by the Online Distributed
Proofreading Team. The samples for calibration are from Python's own manual, as `pydoc` has it.
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from timing import describe_machine, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from ferrule.torch import quantize_model

INT4 = {"bits": 4, "group_size": 64, "symmetric": False}
TOKENS, WINDOW, PROMPT, NEW_TOKENS, ROUNDS = 5000, 500, 16, 32, 5
SAMPLES, SAMPLE_LENGTH = 32, 512


def formats(batches):
    """A head that is excluded becomes int8."""
    body = {"exclude": "lm_head"}
    return {
        "int8": {},
        "FP8": {"format": "fp8"},
        "int4, the head too": INT4,
        "int4": INT4 | body,
        "int4, clipped": INT4 | body | {"clip": True},
        "int4, calibrated": INT4 | body | {"calibration": batches},
        "NVFP4": body | {"format": "nvfp4"},
        "MXFP4": body | {"format": "mxfp4"},
    }


def batches_of_the_manual(tokenizer):
    text = " ".join(" ".join(topics.values()).split())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, SAMPLE_LENGTH, SAMPLE_LENGTH)
    return windows[:: len(windows) // SAMPLES][:SAMPLES].split(2)


def perplexity(model, tokens):
    losses = [model(window, labels=window).loss.item() for window in tokens.view(-1, 1, WINDOW)]
    return math.exp(statistics.mean(losses))


def tokens_a_second(model, prompt):
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
    )
    return NEW_TOKENS / (time.perf_counter() - start)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--no-timing", action="store_true", help="Skip generating.")
    arguments = parser.parse_args()
    name, tokenizer = arguments.model, AutoTokenizer.from_pretrained(arguments.model)
    text = Path(__file__).with_name("opticks.txt").read_text(encoding="utf-8")
    tokens = tokenizer(text, return_tensors="pt").input_ids[0, :TOKENS]
    assert len(tokens) == TOKENS
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    base = perplexity(original, tokens)
    models, rows = [original], [["float32", f"{base:.2f}", "", ""]]
    for title, form in formats(batches_of_the_manual(tokenizer)).items():
        model, start = copy.deepcopy(original), time.process_time()
        models.append(quantize_model(quantize_model(model, **form)))
        seconds, value = time.process_time() - start, perplexity(model, tokens)
        rows.append([title, f"{value:.2f}", f"{value / base - 1:+.2%}", seconds])
    header = ["Weights", "Perplexity", "Change", "Converting, CPU-seconds"]
    if not arguments.no_timing:
        # The models take turns, so that a noisy machine is unfair to none of them.
        prompt = tokens[None, :PROMPT]
        rounds = [[tokens_a_second(model, prompt) for model in models] for _ in range(ROUNDS)]
        speeds = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
        rows = [[*row, speed, speed / speeds[0]] for row, speed in zip(rows, speeds, strict=True)]
        header += ["Tokens a second", "Speed-up"]
    print(f"{name}; {describe_machine('cpu')}")
    print_table(header, rows)


if __name__ == "__main__":
    main()
