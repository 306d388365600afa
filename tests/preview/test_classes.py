"""`Pipeline.classes`: from each source that has names, and through steps and mixes."""

import json

import datasets
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, Value
from format_files import save
from media_files import flat

import feedline as fl

PETS = ["dog", "cat", "émeu"]


def dataset(names=PETS, column="label"):
    features = Features({"text": Value("string"), column: ClassLabel(names=names)})
    return datasets.Dataset.from_dict({"text": ["a", "b"], column: [1, 0]}, features)


def labelled(*arguments, **options):
    return fl.source(dataset(*arguments, **options))


def refused(pipeline, message):
    with pytest.raises(fl.ArgumentError, match=message):
        pipeline.classes  # noqa: B018


def doubted(pipeline, message):
    with pytest.warns(fl.FeedlineWarning, match=message):
        return pipeline.classes


def coco(folder, **options):
    categories = [{"id": 90, "name": "zebra"}, {"id": 3, "name": "car"}, {"id": 17, "name": "cat"}]
    images = [{"id": 1, "file_name": "a.png", "width": 8, "height": 8}]
    boxes = [{"id": n, "image_id": 1, "category_id": n, "bbox": [0, 0, 4, 4]} for n in (90, 3)]
    save(folder / "a.png", flat(0))
    content = {"images": images, "annotations": boxes, "categories": categories}
    return fl.read(save(folder / "a.json", json.dumps(content)), format="coco", **options)


def test_a_hugging_face_dataset_in_each_of_its_forms():
    data = dataset()
    for each in (data, data.with_format("numpy"), data.to_iterable_dataset()):
        assert fl.source(each).classes == PETS
    assert doubted(fl.source(data.with_transform(dict)), "dataset's transform") == PETS
    assert fl.source(data.remove_columns("label")).classes is None
    assert fl.source([{"label": 1}]).classes is None


def test_a_tree_names_each_label(tmp_path):
    for name in ("train/dog/1", "train/cat/1", "train/fox/1", "val/fox/1"):
        save(tmp_path / f"{name}.png", flat(0))
    train, valid = (fl.read(tmp_path, split=split) for split in ("train", "val"))
    given = fl.read(tmp_path / "val", classes=["fox", "owl"])
    assert train.decode_image("path").classes == valid.classes == ["cat", "dog", "fox"]
    assert given.classes == ["fox", "owl"]
    for pipeline in (train, valid, given):
        assert all(pipeline.classes[row["label"]] == row["folder"] for row in pipeline.rows())
    refused(fl.concat([train, given]), "0 is 'cat' in source '0', but 'fox' in source '1'")
    save(tmp_path / "numbered/label=7/1.png", flat(0))
    assert fl.read(tmp_path / "numbered").classes is None


def test_the_files_that_hugging_face_writes(tmp_path):
    dataset().to_parquet(tmp_path / "a.parquet")
    dataset().save_to_disk(tmp_path / "saved")
    assert fl.read(tmp_path / "a.parquet").classes == fl.read(tmp_path / "saved").classes == PETS
    for _ in ("built", "loaded"):
        assert fl.read(tmp_path / "a.parquet", index=tmp_path / "index").classes == PETS
    table = pq.read_table(tmp_path / "a.parquet")
    pq.write_table(table.drop(["label"]), tmp_path / "less.parquet")
    assert fl.read(tmp_path / "less.parquet").classes is None
    for note in ("{", "[]", '{"info": {"features": {"label": {"_type": "ClassLabel"}}}}'):
        pq.write_table(table.replace_schema_metadata({"huggingface": note}), tmp_path / "b.parquet")
        assert fl.read(tmp_path / "b.parquet").classes is None
    both = fl.read([tmp_path / "a.parquet", tmp_path / "b.parquet"])
    assert doubted(both, "None are known for 'label' in .*b.parquet") == PETS


def test_one_file_among_many_that_disagrees_is_found(tmp_path):
    usual, other = dataset().data.table, dataset(PETS[::-1]).data.table
    for number in range(40):
        pq.write_table(other if number == 1 else usual, tmp_path / f"{number:02}.parquet")
    refused(fl.read(tmp_path), "0 is 'dog' in .*00.parquet, but 'émeu' in .*01.parquet")


def test_files_of_rewritten_labels_do_not_keep_the_old_names(tmp_path):
    dataset().to_parquet(tmp_path / "a.parquet")
    turned = fl.read(tmp_path / "a.parquet").map_batches(
        lambda table: table.set_column(1, "label", pc.subtract(1, table["label"])), format="arrow"
    )
    turned.write_parquet(tmp_path / "out")
    assert fl.read(tmp_path / "out").classes is None


def test_labels_in_lists_and_in_fields():
    features = {"tags": [ClassLabel(names=["O", "B"])], "o": {"kind": [ClassLabel(names=PETS)]}}
    data = datasets.Dataset.from_dict({"tags": [[0]], "o": [{"kind": [1]}]}, Features(features))
    pipeline = fl.source(data)
    refused(pipeline, r"'tags', 'o.kind' each have their own.*select\('tags'\)")
    assert (pipeline.select("tags").classes, pipeline.drop("tags").classes) == (["O", "B"], PETS)
    assert pipeline.rename({"o": "label", "tags": "labels"}).classes == ["O", "B"]


@pytest.mark.parametrize("given", [None, ["unseen", "zebra", "car"]])
def test_coco_names_each_label(tmp_path, given):
    pipeline = coco(tmp_path, classes=given)
    assert pipeline.classes == (given or ["car", "cat", "zebra"])
    (row,) = pipeline.head()
    assert [pipeline.classes[label] for label in row["labels"]] == row["category_names"]


def test_cropping_and_augmenting_boxes_keeps_their_classes(tmp_path):
    from torchvision.transforms import v2

    boxes = coco(tmp_path).select("file_name", "boxes", "labels")
    options = {"size": 4, "crop": "random", "boxes": "boxes"}
    cropped = boxes.decode_image("file_name", box_columns="labels", **options)
    roles = {"file_name": "image", "boxes": "boxes", "labels": "labels"}
    renamed = boxes.decode_image("file_name", box_columns={"labels": "kinds"}, **options)
    for pipeline in (cropped.augment(v2.RandomHorizontalFlip(), roles), renamed.drop("labels")):
        assert pipeline.classes == ["car", "cat", "zebra"]


def test_classes_pass_the_steps_that_leave_labels_alone():
    source = labelled()
    for pipeline in (
        source.shuffle().repeat().take(3).filter(lambda row: True).filter(pc.field("label") > 0),
        source.split([0.5, 0.5])[0].batch_by("label", 2),
        source.rename({"label": "y"}).map(lambda row: {"label": 9}, writes="label").select("y"),
        source.resample(balance="label").tokenize("bytes").pack(4, keep=["label"]),
        source.rename({"label": "text", "text": "label"}).drop("label"),
        fl.zip([source.select("label"), fl.source(lambda: iter([{"a": 1}] * 2))]),
    ):
        assert pipeline.classes == PETS


def test_labels_that_were_dropped_or_rewritten_are_refused():
    source = labelled()
    refused(source.drop("label").shuffle(), r"drop\(label\) leaves out 'label'")
    refused(source.select("text"), r"select\(text\) leaves out 'label'")
    refused(source.drop("label").rename({"text": "label"}), "leaves out")
    refused(fl.source(dataset(), columns=["text"]), "leaves out")
    refused(labelled(column="labels").tokenize("bytes").pack(4), "leaves out 'labels'")
    refused(source.map(lambda row: {"label": 0}, writes="label"), "rewrites 'label'")
    refused(source.map_batches(source.fit(fl.Categories(["label"])), rowwise=True), "rewrites")


def test_after_a_function_that_may_change_anything_it_warns():
    for pipeline in (labelled().map(dict).select("label"), labelled().map_batches(dict)):
        assert doubted(pipeline, r"\(dict\) may have changed the labels") == PETS


def test_sources_of_a_mix_must_agree():
    text = fl.source([{"text": "no label"}])
    agreeing = [labelled(PETS[:2]), labelled(), text, labelled(["x", "y"]).drop("label")]
    assert fl.sample(agreeing, [1, 1, 1, 1], into="from").classes == PETS
    mix = fl.concat({"a": labelled(), "b": labelled(["dog", "fox"])})
    refused(mix.shuffle(), "1 is 'cat' in source 'a', but 'fox' in source 'b'")
    refused(fl.round_robin([labelled(), mix]), "means different things")
    nameless = fl.concat({"a": labelled(), "b": fl.source([{"label": 1}])})
    assert doubted(nameless, "None are known for 'label' in source 'b'") == PETS


def test_a_cache_remembers_the_classes_of_its_pipeline(tmp_path):
    dataset().to_parquet(tmp_path / "a.parquet")
    source = fl.read(tmp_path / "a.parquet")
    for _ in ("built", "found"):
        assert source.rename({"label": "y"}).cache(tmp_path / "cache").classes == PETS
    refused(source.drop("label").cache(tmp_path / "cache"), "leaves out 'label'")
