"""Generates text with pretrained distilgpt2 on a library's kernels, and checks each call."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import transformers

import gangway
from gangway.torch import dispatch

MODEL = "distilbert/distilgpt2"


def generate(runtime: gangway.Runtime | None, tokens: int = 8) -> str:
    """With no runtime, in plain PyTorch."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    # Left to itself, it would call one fused op for attention, and eight small ones for gelu.
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_implementation="eager", activation_function="gelu_pytorch_tanh"
    )
    # The file's weights lie at odd addresses, so the report would show a copy in every call.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    prompt = tokenizer("A gangway joins a ship to the", return_tensors="pt")
    with dispatch(runtime) if runtime else contextlib.nullcontext():
        ids = model.generate(**prompt, max_new_tokens=tokens, do_sample=False, pad_token_id=0)
    return str(tokenizer.decode(ids[0]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=Path, metavar="LIBRARY", help="a kernel library")
    parser.add_argument("--capture", type=Path, metavar="FOLDER", help="save calls for replay")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as a page")
    options = parser.parse_args()

    runtime = gangway.Runtime(verify=True)
    if options.kernels:
        runtime.load_kernels(options.kernels)
    with runtime.capture(options.capture) if options.capture else contextlib.nullcontext():
        text = generate(runtime)
    report = runtime.report()
    if options.html:
        options.html.write_text(report.to_html(MODEL), encoding="utf-8")
    print(report, text, sep="\n")
    return 1 if report.to_dict()["mismatches"] else 0


if __name__ == "__main__":
    sys.exit(main())
