import pickle

import pytest

import feedline as fl

NUMBERS = fl.source([{"n": n} for n in range(12)])


@pytest.fixture
def launched(monkeypatch):
    def launch(**variables):
        for name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    launch()
    return launch


def ranks(loader):
    return loader.rank, loader.world_size


def test_a_lone_process_is_rank_0_of_1(launched):
    assert ranks(fl.Loader(NUMBERS, 2)) == (0, 1)


def test_the_environment_is_read_at_first_use_and_arguments_beat_it(launched):
    found, given = fl.Loader(NUMBERS, 2), fl.Loader(NUMBERS, 2, rank=0, world_size=2)
    launched(RANK=2, WORLD_SIZE=3)
    assert (ranks(found), ranks(given)) == ((2, 3), (0, 2))


def test_asking_for_the_length_early_does_not_fix_the_rank(launched):
    loader = fl.Loader(NUMBERS, 2)
    assert len(loader) == 6
    launched(RANK=1, WORLD_SIZE=3)
    assert [batch["n"].tolist() for batch in loader] == [[2, 3], [8, 9]]
    assert len(loader) == 2


def test_a_pickled_loader_finds_its_rank_where_it_runs(launched):
    loader = fl.Loader(NUMBERS, 2)
    assert ranks(loader) == (0, 1)
    launched(RANK=1, WORLD_SIZE=2)
    assert ranks(pickle.loads(pickle.dumps(loader))) == (1, 2)


@pytest.mark.parametrize(
    "variables", [{"WORLD_SIZE": 2}, {"RANK": "a", "WORLD_SIZE": 2}, {"RANK": 2, "WORLD_SIZE": 2}]
)
def test_a_faulty_environment_is_refused(launched, variables):
    launched(**variables)
    with pytest.raises(fl.ArgumentError, match=r"RANK|rank must be below"):
        ranks(fl.Loader(NUMBERS, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1}, "Give both"),
        ({"world_size": 2}, "Give both"),
        ({"rank": 2, "world_size": 2}, "must be below"),
        ({"rank": 0, "world_size": 2, "group": object()}, "either group"),
        ({"group": object()}, "not initialized"),
    ],
)
def test_contradictory_arguments_are_refused(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        ranks(fl.Loader(NUMBERS, 2, **options))
