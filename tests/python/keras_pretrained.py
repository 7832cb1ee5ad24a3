"""Checks a pretrained ResNet-18 in Keras. It downloads the weights, so no test suite runs it."""

from importlib import import_module
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import gangway
from gangway.tensorflow import function

RESNET = "timm/resnet18.a1_in1k"


def pretrained() -> Any:
    path = import_module("huggingface_hub").hf_hub_download(RESNET, "model.safetensors")
    weights, layers = import_module("safetensors.numpy").load_file(path), keras.layers

    def apply(layer: Any, x: Any, *values: Any) -> Any:
        y = layer(x)
        layer.set_weights(values)
        return y

    def convolve(x: Any, convolution: str, norm: str, stride: int) -> Any:
        kernel = weights[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        size, _, _, filters = kernel.shape
        x = layers.ZeroPadding2D(size // 2)(x)
        x = apply(layers.Conv2D(filters, size, stride, use_bias=False), x, kernel)
        parts = (weights[f"{norm}.{p}"] for p in ("weight", "bias", "running_mean", "running_var"))
        return apply(layers.BatchNormalization(epsilon=1e-5), x, *parts)

    images = keras.Input((224, 224, 3))
    x = layers.ReLU()(convolve(images, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = layers.ReLU()(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride != 1:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = layers.ReLU()(x + convolve(y, f"{block}.conv2", f"{block}.bn2", 1))
    x = layers.GlobalAveragePooling2D()(x)
    logits = apply(layers.Dense(1000), x, weights["fc.weight"].T, weights["fc.bias"])
    return keras.Model(images, logits)


def main() -> None:
    model, images = pretrained(), tf.random.stateless_normal((2, 224, 224, 3), (0, 0))
    expected, bridged = model(images).numpy(), function(model)
    bridged(images)
    gangway.reset_report()
    actual = bridged(images).numpy()
    report = gangway.report().to_dict()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert expected.std() > 0.1
    assert report["native_ops"] > 0
    assert report["fallback_ops"] > 0
    assert report["bytes_copied"] == 0
    print(
        f"{RESNET}: largest difference {np.abs(actual - expected).max():g}; "
        f"{report['native_ops']} native and {report['fallback_ops']} fallback ops; "
        f"{report['bytes_copied']} bytes copied"
    )


if __name__ == "__main__":
    main()
