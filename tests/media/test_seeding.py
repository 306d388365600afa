import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import distributions
from torch.nn import functional, init
from torchvision.transforms import v2

from feedline.errors import FeedlineWarning
from feedline.media.seeding import seeded

HALVES = torch.full((6,), 0.5)
IMAGES = torch.arange(4 * 3 * 64.0).view(4, 3, 8, 8)
DRAWS = {
    "rand": lambda: torch.rand(3),
    "rand with keywords": lambda: torch.rand(size=(3,), device="cpu", generator=None),
    "randint": lambda: torch.randint(0, 1000, (3,)),
    "randn_like": lambda: torch.randn_like(HALVES),
    "randint_like": lambda: torch.randint_like(HALVES, 1000),
    "randperm": lambda: torch.randperm(20),
    "normal": lambda: torch.normal(0.0, 1.0, (3,)),
    "multinomial": lambda: HALVES.multinomial(6),
    "uniform_": lambda: torch.empty(3).uniform_(2, 3),
    "init": lambda: init.normal_(torch.empty(3)) + init.trunc_normal_(torch.empty(3)),
    "dropout": lambda: torch.nn.Dropout(0.3)(IMAGES),
    "dropout in place": lambda: functional.dropout(IMAGES.clone(), inplace=True),
    "Beta": lambda: distributions.Beta(HALVES, HALVES).sample(),
    "Binomial": lambda: distributions.Binomial(100, HALVES).sample(),
    "Categorical": lambda: distributions.Categorical(HALVES).sample((20,)),
    "Exponential": lambda: distributions.Exponential(HALVES).sample(),
    "Poisson": lambda: distributions.Poisson(HALVES * 99).sample(),
    "StudentT": lambda: distributions.StudentT(HALVES).sample(),
    "MixUp": lambda: v2.MixUp(num_classes=4)(IMAGES, torch.arange(4))[0],
    "CutMix": lambda: v2.CutMix(num_classes=4)(IMAGES, torch.arange(4))[0],
}


def drawn(draw, seed):
    with seeded(seed):
        return torch.stack([draw(), draw()])


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_are_those_of_manual_seed_and_leave_the_global_generator_alone(draw):
    seed = 2**63 + 5
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        expected = torch.stack([draw(), draw()])
    before = torch.get_rng_state()
    assert torch.equal(drawn(draw, seed), expected)
    assert not torch.equal(drawn(draw, 1), expected)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_generator_that_the_caller_passes_is_used():
    def draw():
        return torch.rand(3, generator=torch.Generator().manual_seed(3))

    assert torch.equal(drawn(draw, 1)[0], draw())


def test_other_threads_keep_the_global_generator_and_their_thread_count():
    def elsewhere():
        return torch.rand(3), torch.get_num_threads()

    count = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as pool:
        torch.manual_seed(0)
        expected = torch.rand(3)
        torch.manual_seed(0)
        with seeded(1):
            assert torch.get_num_threads() == 1
            numbers, threads = pool.submit(elsewhere).result()
    assert torch.equal(numbers, expected)
    assert threads == torch.get_num_threads() == count


def test_torch_starts_no_threads():
    def compute():
        before = {each.id for each in psutil.Process().threads()}
        with seeded(1):
            square = torch.rand(400, 400).exp()
            (square @ square).mean()
        started.extend({each.id for each in psutil.Process().threads()} - before)

    started = []
    thread = threading.Thread(target=compute)
    thread.start()
    thread.join()
    assert started == []


def test_a_function_that_takes_no_generator_gets_a_warning():
    with seeded(1):
        functional.dropout2d(IMAGES, training=False)
        with pytest.warns(FeedlineWarning, match="dropout2d takes no generator"):
            functional.dropout2d(IMAGES)


@pytest.mark.slow
def test_torch_is_not_imported():
    code = (
        "import sys, feedline.media.seeding as s\nwith s.seeded(1): print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
