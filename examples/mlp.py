"""Writes mlp.pt beside this file: a small traced classifier with 4 features and 3 classes."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.jit._trace import trace  # torch.jit.trace, which PyTorch 2.16 no longer exports


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(4, 16)
        self.act = nn.PReLU()
        self.head = nn.Linear(16, 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.softmax(self.head(self.act(self.hidden(x))), dim=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # TorchScript is deprecated, which is why graphferry exists
    torch.manual_seed(0)
    traced = trace(Classifier().eval(), torch.zeros(1, 4))
    traced.save(str(Path(__file__).with_suffix(".pt")))
