"""Checks two pretrained models against PyTorch. It downloads them, so no test suite runs it."""

from importlib import import_module

import torch
from torch_models import ResNet18, check_inference

RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    torch.set_grad_enabled(False)
    transformers = import_module("transformers")
    weights = import_module("huggingface_hub").hf_hub_download(RESNET, "model.safetensors")
    resnet = ResNet18().eval()
    resnet.load_state_dict(import_module("safetensors.torch").load_file(weights))
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))

    minilm = transformers.AutoModel.from_pretrained(MINILM).eval()
    sentences = ["A gangway joins a ship to the shore.", "Share the buffer, or say why not."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokens = tokenizer(sentences, padding=True, return_tensors="pt")

    for name, (difference, report) in {
        RESNET: check_inference(lambda: resnet(images)),
        MINILM: check_inference(lambda: minilm(**tokens).last_hidden_state),
    }.items():
        print(
            f"{name}: largest difference {difference:g}; {report['native_ops']} native and "
            f"{report['fallback_ops']} fallback ops; {report['bytes_copied']} bytes copied"
        )


if __name__ == "__main__":
    main()
