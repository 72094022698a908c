"""ResNet-18 with timm's ImageNet weights, as one compiled function.

python examples/hub_resnet18.py [IMAGE]

Reading an image needs Pillow. Without one, it looks at a drawing of black and white rings.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download

import cera_wgpu as cw

weights = cw.load_safetensors(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def folded(conv, norm):
    """The weight and bias of a convolution, with the batch norm that follows it folded in."""
    scale = weights[f"{norm}.weight"] / cw.sqrt(weights[f"{norm}.running_var"] + 1e-5)
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
    return weights[f"{conv}.weight"] * scale[:, None, None, None], bias


def basic_block(name):
    first, second = folded(f"{name}.conv1", f"{name}.bn1"), folded(f"{name}.conv2", f"{name}.bn2")
    shrinks = f"{name}.downsample.0.weight" in weights
    shortcut = folded(f"{name}.downsample.0", f"{name}.downsample.1") if shrinks else None

    def forward(x):
        y = cw.conv2d(x, *first, stride=2 if shrinks else 1, padding=1, activation="relu")
        residual = cw.conv2d(x, *shortcut, stride=2) if shrinks else x
        return cw.nn.relu(cw.conv2d(y, *second, padding=1, residual=residual))

    return forward


stem, head = folded("conv1", "bn1"), (weights["fc.weight"], weights["fc.bias"])
blocks = [basic_block(f"layer{layer}.{i}") for layer in (1, 2, 3, 4) for i in (0, 1)]
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@cw.compile
def classify(images):
    """The five likeliest classes of images of shape (batch, height, width, 3), with values from 0 to 255."""
    x = ((images / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)
    x = cw.nn.max_pool2d(cw.conv2d(x, *stem, stride=2, padding=3, activation="relu"), 3, stride=2, padding=1)
    for block in blocks:
        x = block(x)
    return cw.nn.topk(cw.nn.softmax(cw.linear(cw.mean(x, axis=(2, 3)), *head)), 5)


if len(sys.argv) > 1:
    from PIL import Image, ImageOps

    image = np.asarray(ImageOps.fit(Image.open(sys.argv[1]).convert("RGB"), (224, 224)))
else:
    radius = np.hypot(*np.mgrid[-112:112, -112:112])
    image = np.dstack([radius // 8 % 2 * 255] * 3)

probabilities, classes = classify(image[None])
for probability, number in zip(probabilities[0].tolist(), classes[0].tolist()):
    print(f"ImageNet class {number}: {probability:.1%}")
