"""The pytest plug-in of `make oldest`: which tests run on the lowest declared versions."""

import pytest

TESTS = """
    cache cli distributed ext io/formats io/stores/test_credentials.py io/stores/test_hub.py loader
    ops order plan preview readers release sources tabular text test_api.py test_old_arrow.py
    integrations/test_causal.py integrations/test_lightning.py integrations/test_torch.py
    integrations/test_lightning_packages.py integrations/test_transformers.py
    media/audio/test_decode_audio.py media/audio/test_untidy_files.py media/image media/test_array.py
    runtime/test_budget.py runtime/test_gather.py runtime/test_transfer.py
    trees/matrices trees/test_model.py
"""
"""Of their slow tests, only those of the trainers run."""

CLUSTERS = {"ray", "ray_cluster", "spark"}
"""Ray and Spark are not installed. A test that has one as a fixture or a parameter is left out."""

LEFT_OUT = {
    "TRL needs Transformers 5": ["text/test_real_templates.py"],
    "Transformers 4 lacks the setting": [
        "integrations/test_causal.py::test_where_it_does_a_warning_says_why[llama",
        "integrations/test_transformers.py::TestOnTwoRanks::test_a_checkpoint_on_sigterm",
    ],
}
"""By reason, how the ids of the tests begin."""

_STARTS = tuple(f"tests/{start}" for starts in LEFT_OUT.values() for start in starts)


def pytest_load_initial_conftests(early_config, args):
    if not early_config.known_args_namespace.file_or_dir:
        args += [f"tests/{path}" for path in TESTS.split()]
    args += [f"--ignore={start}" for start in _STARTS if start.endswith(".py")]


def is_left_out(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    needs = {*item.fixturenames, *(each for each in parameters if isinstance(each, str))}
    is_slow = item.get_closest_marker("slow") and item.path.parent.name != "integrations"
    return bool(is_slow or needs & CLUSTERS or item.nodeid.startswith(_STARTS))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]
