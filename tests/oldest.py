"""The pytest plug-in of `make oldest`: which tests run on the lowest declared versions."""

import pytest

TESTS = """
    cache cli distributed ext io/formats io/stores/test_credentials.py io/stores/test_hub.py loader
    ops order plan preview readers release sources tabular text test_api.py test_old_arrow.py
    integrations/test_causal.py integrations/test_lightning.py integrations/test_torch.py
    integrations/test_lightning_packages.py integrations/test_transformers.py
    media/audio/test_decode_audio.py media/audio/test_untidy_files.py
    media/image media/test_array.py
    runtime/test_gather.py runtime/test_transfer.py
    trees/matrices trees/test_model.py
"""

CLUSTERS = {"ray", "ray_cluster", "spark"}
"""Ray and Spark are not installed. A test that has one as a fixture or a parameter is left out."""

LEFT_OUT = {
    "They take long, and depend little on other libraries": [
        "distributed/test_lane_shares.py",
        "loader/test_totals.py",
        "ops/test_memory_window.py",
        "ops/test_resample.py",
        "ops/test_schedule.py",
        "plan/test_late.py",
        "sources/index/test_index_traffic.py",
        "sources/index/test_indexed_rows.py",
    ],
    "TRL needs pyarrow 21, and JAX needs NumPy 2": [
        "text/test_real_templates.py",
        "test_api.py::test_the_page_has_all_of_an_integration[orbax]",
        "test_api.py::test_the_page_has_all_of_an_integration[trl]",
    ],
    "Under NumPy 1, Transformers cannot load the generators' states that it saved under NumPy 2": [
        "release/test_released_files.py::test_a_trainer_goes_on_from_its_checkpoint[transformers]",
    ],
    "Transformers 4 lacks the setting": [
        "integrations/test_causal.py::test_where_it_does_a_warning_says_why[llama",
        "integrations/test_transformers.py::TestOnTwoRanks::test_a_checkpoint_on_sigterm",
    ],
    "Transformers 4, as the reference, finds no mask for T5 and ignores `thinking`": [
        "text/test_chat.py::test_labels_follow_generation_markers_as_transformers_mask_does[google",
        "text/test_chat.py::test_replies_are_found_when_the_template_drops_old_reasoning",
    ],
    "Datasets 4.0, as the writer or the reference, lacks Json and fails on nulls": [
        "io/formats/test_table_writers.py::test_datasets",
        "sources/media_files/test_metadata.py::test_further_files_and_lists_are_those_of_datasets",
        "text/test_shapes.py::test_chats_that_datasets_stored_as_json",
    ],
    "pandas 2 writes decimals as floats, and milliseconds with six digits": [
        "io/formats/test_text_writers.py::test_datasets",
        "io/formats/test_text_writers.py::test_pandas_csv::",
        "io/formats/test_text_writers.py::test_pandas_json_has_times_in_milliseconds",
    ],
    "pyarrow 17 cannot build the test's views, or read one of the samples": [
        "io/formats/test_table_parts.py::test_parts_of_a_batch_hold_what_the_whole_does",
        "io/formats/test_tables.py::test_parquet_from_many_writers_equals_what_arrow_reads",
    ],
    "pyarrow 17 has no null fixed-size list in Parquet, and no tensor within a map": [
        "io/formats/test_table_writers.py::test_polars[parquet]",
        "io/formats/test_tensors.py::test_tensors_keep_their_shapes_within_lists_structs_and_maps",
        "io/formats/test_tensors.py::test_tensors_survive_write_parquet[ray with nulls]",
    ],
    "Video needs a later PyAV than sound does": [
        "cache/test_identity.py::test_a_key_stands_for_code_and_for_no_other_argument[decode_video",
        "cache/test_identity.py::test_an_argument_that_decides_no_row_leaves_it_alone[decode_video",
        "cache/test_identity.py::test_each_argument_that_decides_rows_changes_the_fingerprint",
        "cache/test_identity.py::test_no_internal_name_and_no_display_text_enters_it",
        "cli/test_media.py::test_a_video",
        "cli/test_media.py::test_check_decodes_videos",
        "preview/test_head.py::test_a_video",
    ],
    "PyAV 14 will not write these files": [
        "media/audio/test_untidy_files.py::test_a_vorbis_segment_is_that_slice_whatever_times",
        "media/audio/test_untidy_files.py::test_an_opus_file_with_uneven_times_is_read_whole",
    ],
    "Pillow 11.0 has no AVIF, and takes these TIFFs for damaged": [
        "media/image/test_annotations.py::test_raw_neither_drops_nor_rescales_the_bands_of_a_tiff",
        "media/image/test_decode_image.py::test_rarer_image_formats_decode[AVIF]",
    ],
    "The recorded fingerprint holds a model of another XGBoost": [
        "release/test_released_names.py::test_a_cache_is_found_under_its_released_name[tree model",
        "release/test_released_names.py::test_a_cache_is_found_under_its_released_name[binary tree",
    ],
    "Older Typer shows `default: None` in its help, and older Rich adds an empty line": [
        "cli/test_cli.py::test_an_error_is_one_message_and_status_2[check]",
        "release/test_released_surface.py::test_a_command_has_the_released_flags_and_defaults",
    ],
}
"""By reason, how the ids of the tests begin. A last `::` marks the end of an id."""

_STARTS = tuple(f"tests/{start}" for starts in LEFT_OUT.values() for start in starts)


def pytest_load_initial_conftests(early_config, args):
    if not early_config.known_args_namespace.file_or_dir:
        args += [f"tests/{path}" for path in TESTS.split()]
    args += [f"--ignore={start}" for start in _STARTS if start.endswith(".py")]


def is_left_out(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    needs = {*item.fixturenames, *(each for each in parameters if isinstance(each, str))}
    return bool(needs & CLUSTERS or f"{item.nodeid}::".startswith(_STARTS))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]
