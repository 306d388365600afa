import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def main(light_training):
    return runpy.run_path(Path(__file__).parents[3] / "examples/speech_classifier.py")["main"]


def test_the_loss_falls_on_generated_clips(main):
    losses = main()
    assert losses[-1] < losses[0] / 4


def test_the_loss_falls_on_spoken_digits(main, samples):
    losses = main(samples / "speech-fsdd")
    assert losses[-1] < losses[0] / 2
