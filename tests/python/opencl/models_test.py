"""Whole models on the device. It downloads ResNet-18 and distilgpt2."""

import huggingface_hub
import safetensors.torch
import torch
import transformers
from torch.testing import assert_close
from torch_models import ResNet18


@torch.no_grad()
def check(runtime, shared, model, x, infer):
    expected = infer(model, x)
    model, x = model.to("npu"), x.to("npu")
    runtime.reset_report()
    actual = infer(model, x)
    report = runtime.report().to_dict()
    assert actual.is_npu
    assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
    assert report["fallback_ops"] > 0
    assert (report["bytes_copied"] == 0) == shared
    return report


def test_pretrained_resnet18(runtime, shared):
    model = ResNet18().eval()
    weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(weights))
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    check(runtime, shared, model, images, lambda model, x: model(x))


def test_pretrained_distilgpt2(runtime, shared):
    def generate(model, prompt):
        made = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=3,
            do_sample=False,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat([*made.logits, made.sequences], 1)

    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "A gangway joins", return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert check(runtime, shared, model, prompt.input_ids, generate)["native_ops"] > 0


def test_fifty_steps_of_training_give_the_hosts_losses(runtime):
    def train(device):
        torch.manual_seed(0)
        shape = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 64, "n_positions": 16}
        config = transformers.GPT2Config(**shape, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config).to(device)
        optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
        text = torch.randint(64, (4, 16)).to(device)
        losses = []
        for _ in range(50):
            loss = model(text, labels=text).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    runtime.reset_report()
    losses = train("npu")
    assert_close(losses, train("cpu"))
    assert losses[-1] < losses[0] / 2
    assert runtime.report().to_dict()["native_ops"] > 0
