"""The update of benchmark/impala_update.py in PyTorch. Prints `clock STEP SECONDS` as it goes."""

import sys
import time

import torch
from torch import nn


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(*(layer for _ in range(2) for layer in (nn.ReLU(), nn.Conv2d(width, width, 3, padding=1))))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def main(total_timesteps: int) -> None:
    network = nn.Sequential()
    for inputs, width in [(3, 16), (16, 32), (32, 32)]:
        network.extend(
            [nn.Conv2d(inputs, width, 3, padding=1), nn.MaxPool2d(3, 2, 1), Residual(width), Residual(width)]
        )
    network.extend([nn.Flatten(), nn.ReLU(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 15 + 1)])
    adam = torch.optim.Adam(network.parameters(), 5e-4, eps=1e-5)
    obs, action = torch.randint(256, (256, 64, 64, 3), dtype=torch.uint8), torch.randint(15, (256,))
    noise = torch.randn(256)
    for step in range(256, total_timesteps + 1, 256):
        logits, value = network(obs.permute(0, 3, 1, 2) / 255).split(15, dim=1)  # channels last, its faster layout
        policy = torch.distributions.Categorical(logits=logits)
        ratio = (policy.log_prob(action) - noise + 3).exp()
        gain = torch.minimum(noise * ratio, noise * ratio.clamp(0.8, 1.2)) + 0.01 * policy.entropy()
        adam.zero_grad()
        (0.25 * (value[:, 0] - noise) ** 2 - gain).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        adam.step()
        print("clock", step, time.time())


if __name__ == "__main__":
    main(int(sys.argv[-1]))  # after --total-timesteps
