"""Pretrained models, which it downloads."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from model_check import check_model
from safetensors.torch import load_file
from torch_models import ResNet18

from gangway.torch import dispatch

GPT2 = "distilbert/distilgpt2"


def test_resnet18(runtime, stream):
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    torch.manual_seed(0)
    check_model(runtime, model, torch.randn(2, 3, 224, 224))


@pytest.fixture
def gpt2():
    return transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval()


@pytest.fixture(scope="module")
def prompt():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    return tokenizer("A gangway joins a ship to the", return_tensors="pt")


def test_distilgpt2(runtime, stream, gpt2, prompt):
    check_model(runtime, gpt2, prompt.input_ids, lambda model, tokens: model(tokens).logits)


def test_distilgpt2_generates_the_hosts_text(runtime, gpt2, prompt):
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = gpt2.generate(**prompt, **options)
    with dispatch(runtime):
        actual = gpt2.cuda().generate(**{k: v.cuda() for k, v in prompt.items()}, **options)
    assert actual.tolist() == expected.tolist()
    assert runtime.report().to_dict()["bytes_copied"] == 0
