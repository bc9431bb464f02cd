"""Train the example and write its weights and data beside this file. Needs scikit-learn."""

from pathlib import Path

import numpy as np
import torch
from model import WEIGHTS, DigitNet
from safetensors.torch import save_file
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
TEST_IMAGES, CALIBRATION_IMAGES, EPOCHS = 360, 200, 30


def train(images: torch.Tensor, labels: torch.Tensor) -> DigitNet:
    network = DigitNet()
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return network.eval()


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.images))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]
    network = train(images[TEST_IMAGES:], labels[TEST_IMAGES:])

    save_file(network.state_dict(), WEIGHTS)
    samples = images[:, None].numpy()  # each sample keeps the model's batch axis of 1
    np.savez_compressed(HERE / "calibration.npz", image=samples[TEST_IMAGES:][:CALIBRATION_IMAGES])
    np.savez_compressed(HERE / "test.npz", image=samples[:TEST_IMAGES])
    np.save(HERE / "labels.npy", labels[:TEST_IMAGES].numpy())
    correct = network(images[:TEST_IMAGES]).argmax(1) == labels[:TEST_IMAGES]
    print(f"test accuracy in float: {correct.float().mean():.1%}")


if __name__ == "__main__":
    main()
