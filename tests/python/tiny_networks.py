"""Small convolutional networks with random weights, whose batch norms all matter."""

import torch
from torch import nn
from torch.nn import functional


def settled(model):
    torch.manual_seed(0)
    for module in model.modules():
        if hasattr(module, "running_var"):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.1, 0.3)
            module.weight.data.uniform_(0.5, 1.5)[0] *= -1
            module.bias.data.normal_(0.1, 0.2)
    return model.eval()


class Unit(nn.Module):
    def __init__(
        self, inputs, outputs, kernel=1, stride=1, activation=nn.ReLU, norm=nn.BatchNorm2d
    ):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn, self.act = norm(outputs), activation(inplace=True)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        last = Unit(16, outputs, activation=nn.Identity)
        self.body = nn.Sequential(Unit(inputs, 16), Unit(16, 16, 3, stride), last)
        self.shortcut = nn.Identity()
        if inputs != outputs:
            self.shortcut = Unit(inputs, outputs, 1, stride, nn.Identity)

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


def resnet():
    torch.manual_seed(0)
    stem = Unit(3, 16, 5, 2), nn.MaxPool2d(3, 2, 1)
    return settled(nn.Sequential(*stem, Bottleneck(16, 32, 2), Bottleneck(32, 32), Unit(32, 8)))


class Detector(nn.Module):
    """The splits, pools, upsampling and concatenations of a YOLO."""

    def __init__(self, half=16):
        super().__init__()
        sizes = [(3, 16, 3), (16, 2 * half, 1), (half, half, 3), (3 * half, half, 3, 2)]
        sizes += [(3 * half, half, 1), (half + 16, 8, 1)]
        self.units = nn.ModuleList(Unit(*size, activation=nn.SiLU) for size in sizes)

    def forward(self, x):
        stem, first, inner, down, pyramid, head = self.units
        fine = stem(x)
        parts = list(first(fine).chunk(2, 1))
        parts.append(parts[1] + inner(parts[1]))
        pools = [down(torch.cat(parts, 1))]
        pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        pools.append(functional.max_pool2d(pools[-1], 7, 1, 3))
        coarse = functional.interpolate(pyramid(torch.cat(pools, 1)), scale_factor=2.0)
        return head(torch.cat([coarse, fine], 1))


def detector(half=16):
    torch.manual_seed(0)
    return settled(Detector(half))


def images(device="cpu", side=24, count=2):
    generator = torch.Generator().manual_seed(side)
    x = torch.randn(count, 3, side, side, generator=generator)
    return x.to(device, memory_format=torch.channels_last)
