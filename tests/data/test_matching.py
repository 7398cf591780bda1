import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pullback as pb
from pullback import data, nn, optim, train
from tests.data.test_loader import Rotating

TRAINING = data.Table(
    {"a": [1, 2, 3], "town": ["Bern", "Oslo", "Rome"], "y": ["ant", "bee", "cat"]}
)
OTHER = data.Table({"town": ["Rome", "Oslo"], "y": ["cat", "ant"], "a": [7, 8]})
EXPECTED = [[[7, 2], [8, 1]], [2, 0]]


class Echo(nn.Module):
    def __init__(self):
        self.weight = pb.zeros(())

    def __call__(self, x):
        return x + self.weight


def learner_of(training, valid=None, *callbacks):
    return train.Learner(
        Echo(),
        optim.SGD(lr=0.1),
        lambda outputs, _: 0 * outputs.sum(),
        training,
        valid,
        callbacks=callbacks,
        progress=False,
    )


def validated(training, valid):
    """Return the batch that a fit validates on, which `evaluate` must see too."""
    seen = []

    def note(event, learner):
        if event == "before_batch" and not learner.training:
            seen.append([learner.inputs.tolist(), learner.targets.tolist()])

    learner = learner_of(data.Loader(training, 9), data.Loader(valid, 9), note)
    learner.fit(epochs=1)
    learner.evaluate()
    assert seen[0] == seen[1]
    return seen[0]


def pair(table):
    table = table.encode("town").encode("y")
    return table.drop("y"), table["y"]


@pytest.fixture
def folders(tmp_path):
    for name in ["train/ant", "train/bee", "train/cat", "valid/ant", "valid/cat", "test/unknown"]:
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (1, 1)).save(tmp_path / name / "one.png")
    return [data.ImageFolder(tmp_path / name) for name in ("train", "valid", "test")]


@pytest.mark.parametrize(
    ("wrap", "labels"),
    [
        (lambda x: x, [0, 2]),
        (lambda x: data.subset(x, [1]), [2]),
        (lambda x: data.split(data.map(x, abs, field=0), [1.0])[0], [0, 2]),
    ],
)
def test_a_class_that_the_validation_folder_lacks_shifts_no_label(folders, wrap, labels):
    assert validated(folders[0], wrap(folders[1]))[1] == labels
    assert folders[1].labels == [0, 1]


class Joined:
    def __init__(self, *parts):
        self.parts = parts

    def __len__(self):
        return len(self.parts[0])

    def __getitem__(self, index):
        return self.parts[0][index]


@pytest.mark.parametrize("wrap", [Joined, lambda x: Joined(data.split(x, [1.0])[0])])
def test_nor_does_it_inside_a_data_set_of_ones_own(folders, wrap, tmp_path):
    with pytest.raises(data.DataError, match=r"(?s)\['ant', 'cat'\] in this data.*classes="):
        validated(wrap(folders[0]), wrap(folders[1]))
    mended = data.ImageFolder(tmp_path / "valid", classes=folders[0].classes)
    assert validated(wrap(folders[0]), wrap(mended))[1] == [0, 2]
    assert validated(wrap(folders[0]), wrap(folders[2]))[1] == [0]


def test_a_transform_that_may_already_mend_the_labels_is_not_second_guessed(folders):
    def doubled(sample):
        return sample[0], 2 * sample[1]

    training, valid, _ = folders
    assert validated(data.map(training, doubled), data.map(valid, doubled))[1] == [0, 4]
    with pytest.raises(data.DataError, match=r"(?s)\['ant', 'cat'\] in this .*classes=training"):
        validated(training, data.map(valid, doubled))


def test_an_unknown_class_is_refused_before_training_but_not_in_a_prediction(folders):
    training, _, test = (data.Loader(each, 9) for each in folders)
    learner = learner_of(training, test)
    with pytest.raises(data.DataError, match=r"include \['unknown'\]"):
        learner.fit(epochs=1)
    assert learner.step == 0
    assert len(learner.predict(test)) == 1


def test_the_classes_of_another_librarys_loader_are_checked(folders):
    theirs = pytest.importorskip("torch").utils.data
    training, valid = (theirs.DataLoader(theirs.Subset(each, [1])) for each in folders[:2])
    with pytest.raises(data.DataError, match=r"\['ant', 'cat'\] in this"):
        learner_of(training, valid).fit(epochs=1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: (np.asarray(x[0]), x[1]),
        lambda x: data.split(x, [1.0])[0],
        lambda x: data.map(data.subset(x, slice(None)), tuple),
    ],
)
def test_columns_and_categories_are_matched_by_name(wrap):
    assert validated(wrap(pair(TRAINING)), wrap(pair(OTHER))) == EXPECTED


def test_the_rows_that_a_transform_sees_are_matched_by_name():
    def sample(row):
        *inputs, label = row.values()
        return np.array(inputs, float), label

    both = [data.map(table.encode("town").encode("y"), sample) for table in (TRAINING, OTHER)]
    assert validated(*both) == EXPECTED


def test_a_table_that_is_a_whole_source_gives_its_columns_in_the_training_datas_order():
    training, other = (data.Loader(x.encode("town").drop("y"), 9) for x in (TRAINING, OTHER))
    learner = learner_of(training)
    learner.model = lambda **columns: pb.stack(list(columns.values()), axis=1)
    assert learner.predict(other).tolist() == EXPECTED[0]


def test_a_prediction_takes_the_training_datas_columns_from_a_data_frame():
    learner = learner_of(data.Loader((TRAINING.encode("town")[["town", "a"]], np.zeros(3)), 9))
    frame = pd.DataFrame({"id": [5], "a": [7], "town": [1]})
    assert learner.predict(data.Loader((frame,), 9)).tolist() == [[1, 7]]
    with pytest.raises(data.DataError, match=r"has the columns \['town'\]"):
        learner.predict(data.Loader((frame[["id", "a"]],), 9))


def test_a_category_that_training_lacks_is_named():
    with pytest.raises(data.DataError, match=r"categories of 'town' include \['Rome'\]"):
        validated(pair(TRAINING[:2]), pair(OTHER))


def test_labels_that_were_edited_in_place_are_not_renumbered():
    inputs, labels = pair(OTHER)
    labels *= 2
    with pytest.raises(data.DataError, match=r"categories of 'y' are \['ant', 'cat'\]"):
        validated(pair(TRAINING), (inputs, labels))


@pytest.mark.parametrize("library", ["pullback", "pytorch"])
def test_predict_gives_every_row_in_the_sources_order(library):
    make = (
        data.Loader if library == "pullback" else pytest.importorskip("torch").utils.data.DataLoader
    )
    loader = make(np.arange(11, dtype=np.float32), 4, shuffle=True, drop_last=True)
    assert learner_of(None).predict(loader).tolist() == list(range(11))
    assert len(list(loader)) == 2


def test_a_run_tells_a_source_of_batches_each_epoch():
    run = train.Run({}, progress=False)
    assert [int(x) for x in run.batches(Rotating(), epochs=2)] == [0, 1, 2, 2, 0, 1]
