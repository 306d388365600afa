import runpy
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture
def main():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Its threads spin while they wait, which starves other tests.
    yield runpy.run_path(Path(__file__).parents[3] / "examples/speech_classifier.py")["main"]
    torch.set_num_threads(threads)


def test_the_loss_falls_on_generated_clips(main):
    losses = main()
    assert losses[-1] < losses[0] / 4


def test_the_loss_falls_on_spoken_digits(main, samples):
    losses = main(samples / "speech-fsdd")
    assert losses[-1] < losses[0] / 2
