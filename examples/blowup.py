"""A training that goes wrong twice, for `samebits replay`: a mislabelled row at step 120, and a NaN at step 200."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Normalize(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=1, keepdim=True)


inputs = torch.randn(250, 16, 8)
targets = inputs[..., :1].sign()
targets[120, 3] = 80
inputs[200, 11] = 0

model = nn.Sequential(nn.Linear(8, 32, bias=False), Normalize(), nn.Dropout(0.1), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for x, y in zip(inputs.to(device), targets.to(device), strict=True):
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss: {loss.item():.4f}")
