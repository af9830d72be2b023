"""The model and the data of the three scripts beside this one. It knows nothing of ranks."""

import argparse
from pathlib import Path

import torch
from torch import nn

CONTEXT = 32
WIDTH = 64


def read_arguments() -> tuple[torch.Tensor, int]:
    """The text's bytes, and the number of steps."""
    parser = argparse.ArgumentParser(description="Train a transformer to predict the next byte.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text(encoding="utf-8-sig").encode()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")
    if len(text) <= CONTEXT:
        parser.error(f"{arguments.text} has {len(text)} bytes; it needs more than {CONTEXT}")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8), arguments.steps


def random_windows(text: torch.Tensor, count: int) -> torch.Tensor:
    starts = torch.randint(len(text) - CONTEXT, (count, 1))
    return text[starts + torch.arange(CONTEXT + 1)].long()


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.1, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss."""
        windows = windows.to(self.positions.device)
        hidden = self.tokens(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=hidden.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits = self.head(hidden)
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
