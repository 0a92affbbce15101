"""SmolLM2-135M-Instruct on the CPU: perplexity, and tokens a second, before and after conversion.

It needs `pip install transformers`, and downloads the model. The text, opticks.txt, is the start of
Book I of Newton's Opticks (1730), in the public domain, as transcribed by the Online Distributed
Proofreading Team.
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path

import torch
from timing import describe_machine, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from ferrule.torch import quantize_model

FORMATS = {
    "int8": {},
    "int4, groups of 64": {"bits": 4, "group_size": 64, "symmetric": False},
}
TOKENS, WINDOW, PROMPT, NEW_TOKENS, ROUNDS = 5000, 500, 16, 32, 5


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
    name = parser.parse_args().model
    text = Path(__file__).with_name("opticks.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :TOKENS]
    assert len(tokens) == TOKENS
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    models = {"float32": original}
    for title, form in FORMATS.items():
        models[title] = quantize_model(copy.deepcopy(original), **form)
    perplexities = {title: perplexity(model, tokens) for title, model in models.items()}
    # The models take turns, so that a noisy machine is unfair to none of them.
    prompt = tokens[None, :PROMPT]
    rounds = [[tokens_a_second(model, prompt) for model in models.values()] for _ in range(ROUNDS)]
    speeds = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
    print(f"{name}; {describe_machine('cpu')}")
    base = perplexities["float32"]
    print_table(
        ["Weights", "Perplexity", "Change", "Tokens a second", "Speed-up"],
        [
            [title, f"{value:.2f}", f"{value / base - 1:+.2%}", speed, speed / speeds[0]]
            for (title, value), speed in zip(perplexities.items(), speeds, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
