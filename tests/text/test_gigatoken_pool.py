import subprocess
import sys
from contextlib import ExitStack

import pytest

from feedline.text import gigatoken_pool
from feedline.text.gigatoken_pool import GigatokenPool
from feedline.text.load import find_definition

GPT2 = "openai-community/gpt2"
MIB = 1 << 20

COUNT_INSTANCES = f"""
import gigatoken, numpy as np, pyarrow as pa
from feedline.text import gigatoken_pool
from feedline.text.tokenizers_backend import HuggingFaceTokenizer
from feedline.text.load import find_definition

gigatoken_pool._CACHE_BYTES, gigatoken_pool._LEAST_TEXT_BYTES = 24 << 20, 1 << 20
built, build = [], gigatoken.Tokenizer.from_json
gigatoken.Tokenizer.from_json = lambda json: built.append(1) or build(json)

def words(seed):
    letters = np.random.default_rng(seed).integers(97, 123, 1 << 19, np.uint8)
    letters[::9] = 32
    return letters.tobytes().decode()

tokenizer = HuggingFaceTokenizer(find_definition({GPT2!r}))
encode = lambda seed: tokenizer.encode(pa.array([words(seed)], pa.large_string())).ids
first = encode(0)
for distinct in (1, 24):
    for n in range(24):
        encode(n % distinct)
    assert np.array_equal(encode(0), first)
    print(len(built))
"""


@pytest.fixture(scope="module")
def json():
    return find_definition(GPT2).json


def renewals(json, monkeypatch, memory, threads=1):
    """The MiB of text after which there were new instances, given the memory after so many."""
    pool, known, found = GigatokenPool(json, load=lambda _: object()), [], []
    for done in range(threads, 65, threads):
        monkeypatch.setattr(gigatoken_pool, "_private_memory", lambda at=done: memory(at) * MIB)
        with ExitStack() as stack:
            instances = [stack.enter_context(pool.borrow(MIB)) for _ in range(threads)]
        assert len(set(map(id, instances))) == threads
        if known and instances[0] not in known:
            found.append(done - threads)
        known += instances
    return found


@pytest.mark.slow
def test_text_without_repeats_gets_new_instances_and_repeated_text_does_not():
    output = subprocess.check_output([sys.executable, "-c", COUNT_INSTANCES], text=True)
    repeated, distinct = map(int, output.split())
    assert repeated == 1
    assert 2 <= distinct <= 12


def test_memory_that_is_high_or_falls_renews_nothing(json, monkeypatch):
    assert renewals(json, monkeypatch, lambda done: 9000 - 10 * done) == []


@pytest.mark.parametrize(("threads", "wanted"), [(1, [23, 46]), (2, [46])])
def test_each_instance_may_grow_by_a_fixed_amount(json, monkeypatch, threads, wanted):
    assert renewals(json, monkeypatch, lambda done: 10 * done, threads) == wanted


def test_growth_counts_from_the_lowest_point(json, monkeypatch):
    assert renewals(json, monkeypatch, lambda done: 9000 if done < 30 else 10 * done) == [52]


def test_memory_that_swings_for_other_reasons_does_not_renew_at_every_call(json, monkeypatch):
    assert renewals(json, monkeypatch, lambda done: 1000 * (done % 4)) == list(range(9, 64, 8))


def test_steps_with_one_tokenizer_share_their_instances(json):
    pool = GigatokenPool.shared(json)
    assert GigatokenPool.shared(find_definition(GPT2).json) is pool
    assert GigatokenPool.shared(f"{json} ") is not pool
