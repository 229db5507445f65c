"""Train on synthetic.npz from its manifest alone, without fedglad. Run it in the export's folder."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

manifest = json.loads(Path("synthetic.json").read_bytes())
arrays = np.load("synthetic.npz")
images, labels = (torch.from_numpy(arrays[manifest[part]["key"]]) for part in ("images", "labels"))
mean, std = (torch.tensor(manifest["normalisation"][key]).view(-1, 1, 1) for key in ("mean", "std"))
_, channels, side, _ = manifest["images"]["shape"]
recipe = next(iter(manifest["recipe"].values()))

features = [nn.Conv2d(channels, 16, 3, padding=1), nn.GroupNorm(16, 16), nn.ReLU(), nn.AvgPool2d(side // 8)]
network = nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 8 * 8, len(manifest["classes"])))
optimizer = torch.optim.AdamW(network.parameters(), recipe["lr"], weight_decay=recipe["weight_decay"])
for _ in range(recipe["epochs"]):
    for rows in torch.randperm(len(images)).split(recipe["batch_size"]):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network((images[rows] - mean) / std), labels[rows]).backward()
        optimizer.step()
