"""GGR in a plain PyTorch loop. The auxiliary loss is a harmful one: it trains on wrong labels."""

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from osrbench.methods import GGR

digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)

for name in ("plain sum", "GGR"):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    ggr = GGR(model.parameters(), mode="vlr")
    for _ in range(300):
        supervised = cross_entropy(model(images[:300]), labels[:300])
        auxiliary = cross_entropy(model(images[300:1000]), (labels[300:1000] + 1) % 10)
        optimizer.zero_grad()
        if name == "GGR":
            ggr.backward(supervised, auxiliary)
        else:
            (supervised + auxiliary).backward()
        optimizer.step()
    accuracy = (model(images[1000:]).argmax(1) == labels[1000:]).float().mean()
    print(f"{name}: supervised loss {supervised.item():.3f}, accuracy on other images {accuracy:.3f}")
