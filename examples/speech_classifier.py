"""Train a small classifier on sound clips that a table names.

    python examples/speech_classifier.py [FOLDER]

FOLDER holds clips whose names start with their label, such as `7_jackson_32.wav` of the Free Spoken
Digit Dataset. Without it, the example makes clips of ten synthetic vowels. It needs the extras
`audio` and `torch`.
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn

import feedline as fl

RATE, CLASSES, EPOCHS = 8000, 10, 8
WINDOW, HOP = 256, 128


def make_vowels(folder: Path) -> None:
    """A class is a pair of resonances. Pitch, length and sample rate vary from clip to clip."""
    rng = np.random.default_rng(0)
    for number in range(200):
        label, rate = number % CLASSES, int(rng.choice([8000, 16000]))
        time = np.arange(int(rng.uniform(0.2, 0.6) * rate)) / rate
        harmonics = rng.uniform(100, 140) * np.arange(1, 25)[:, None]
        resonances = np.array([350 + 400 * (label % 2), 1100 + 400 * (label // 2)])
        gains = np.exp(-(((harmonics - resonances) / 120) ** 2)).sum(axis=1)
        voice = 0.15 * gains @ np.sin(2 * np.pi * harmonics * time)
        soundfile.write(folder / f"{label}_{number}.wav", rng.normal(voice, 0.01), rate)


def write_table(clips: Path, table: Path) -> None:
    with table.open("w", newline="") as file:
        rows = [(path.resolve(), path.name[0]) for path in sorted(clips.glob("*.wav"))]
        csv.writer(file).writerows([("path", "label"), *rows])


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        bins = WINDOW // 2 + 1
        self.frames = nn.Sequential(
            nn.BatchNorm1d(bins), nn.Conv1d(bins, 64, 5, padding=2), nn.ReLU()
        )
        self.head = nn.Linear(64, CLASSES)

    def forward(self, audio: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        window = torch.hann_window(WINDOW)
        spectra = torch.stft(audio, WINDOW, HOP, window=window, return_complex=True)
        features = self.frames((spectra.abs() + 0.01).log())
        # The lengths keep the padding out of the mean.
        real = (torch.arange(features.shape[2]) * HOP < lengths[:, None])[:, None]
        return self.head((features * real).sum(2) / real.sum(2))


def train(table: Path) -> list[float]:
    """Returns the mean loss of each epoch."""
    clips = fl.read(table).decode_audio("path", into="audio", sample_rate=RATE, max_duration=1)
    training, held_out = clips.split([0.8, 0.2])

    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    loader = fl.Loader(training.shuffle(), batch_size=16, format="torch")
    history = []
    for epoch in range(EPOCHS):
        losses = []
        for batch in loader:
            scores = model(batch["audio"], batch["audio_length"])
            loss = nn.functional.cross_entropy(scores, batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        history.append(float(np.mean(losses)))
        print(f"epoch {epoch}: loss {history[-1]:.3f}")

    model.eval()
    right = [
        model(batch["audio"], batch["audio_length"]).argmax(1) == batch["label"]
        for batch in fl.Loader(held_out, batch_size=64, format="torch")
    ]
    print(f"held-out accuracy: {torch.cat(right).float().mean():.0%}")
    return history


def main(folder: str | None = None) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            make_vowels(Path(scratch))
        write_table(Path(folder or scratch), Path(scratch, "clips.csv"))
        return train(Path(scratch, "clips.csv"))


if __name__ == "__main__":
    main(*sys.argv[1:2])
