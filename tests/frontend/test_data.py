import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from armc.errors import InputError
from armc.frontend.data import ImageOptions, notes_on, samples_from
from armc.frontend.labels import load_labels

IMAGE = [((1, 3, 4, 5), torch.float32)], ["x"]
PAIR = [((1, 2), torch.float32), ((1, 2), torch.int64)], ["x", "mask"]
DATA = np.random.default_rng(0).random((12, 1, 3, 4, 5), np.float32)
X, MASK = torch.rand(3, 1, 2), torch.arange(6).reshape(3, 1, 2)
UNIT_RANGE = ImageOptions((0.0,), (1.0,))


def assert_holds(samples, *stacks):
    columns = [torch.stack(column) for column in zip(*samples, strict=True)]
    torch.testing.assert_close(columns, [torch.as_tensor(stack) for stack in stacks])
    assert len(samples) == len(stacks[0]) and all(tensor.is_contiguous() for tensor in samples[-1])


@pytest.mark.parametrize(
    "array",
    [
        DATA,
        DATA[:, 0],
        DATA.transpose(0, 1, 3, 4, 2),
        DATA[:, 0].transpose(0, 2, 3, 1),
        DATA.astype(">f8"),
        np.asfortranarray(DATA),
    ],
    ids=["stacked", "no batch axis", "channels last", "both", "big-endian double", "Fortran order"],
)
@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez), ("a.npz", np.savez_compressed)])
def test_array_files(array, name, save, tmp_path):
    save(tmp_path / name, array)
    assert_holds(samples_from(tmp_path / name, *IMAGE), DATA)


@pytest.mark.parametrize("wrap", [lambda t: t, list, lambda t: {"images": t, "labels": torch.arange(12)}])
def test_tensor_files(wrap, tmp_path):
    torch.save(wrap(torch.from_numpy(DATA)), tmp_path / "a.pt")
    assert_holds(samples_from(tmp_path / "a.pt", *IMAGE), DATA)


def test_a_folder_is_read_in_natural_order(tmp_path):
    for index, sample in enumerate(DATA):
        np.save(tmp_path / f"frame{index}.npy", sample[0])
    for clutter in ("README.txt", "._frame0.npy", "labels.npy"):
        (tmp_path / clutter).write_text("not a sample")
    samples = samples_from(tmp_path, *IMAGE)
    assert_holds(samples, DATA)
    assert_holds(samples[2::3], DATA[2::3])


@pytest.mark.parametrize(
    "data",
    [
        (X, MASK),
        {"mask": MASK, "x": X},
        {"first": X.numpy(), "second": MASK.int().numpy()},
        list(zip(X, MASK, strict=True)),
        [{"mask": mask, "x": x} for x, mask in zip(X, MASK, strict=True)],
        ((x, mask) for x, mask in zip(X, MASK, strict=True)),
        TensorDataset(X, MASK),
        DataLoader(TensorDataset(X[:, 0], MASK[:, 0], torch.arange(3)), batch_size=2),
    ],
)
def test_python_objects(data):
    samples = samples_from(data, *PAIR)
    assert_holds(samples, X, MASK)
    assert_holds(samples, X, MASK)


def test_nested_dictionaries_match_by_name():
    data = [({"mask": mask, "x": x},) for x, mask in zip(X, MASK, strict=True)]
    assert_holds(samples_from(data, PAIR[0], ["batch_x", "batch_mask"]), X, MASK)


def test_rows_are_grouped_into_the_models_batch():
    assert_holds(samples_from(DATA[:, 0], [((4, 3, 4, 5), torch.float32)], ["x"]), DATA.reshape(3, 4, 3, 4, 5))


def test_scalar_inputs():
    assert_holds(samples_from(iter(torch.arange(3.0)), [((), torch.float32)], ["x"]), torch.arange(3.0))


@pytest.mark.parametrize(
    ("data", "inputs", "message"),
    [
        (DATA[..., :3], IMAGE, r"shape \[12, 1, 3, 4, 3\], but input x takes \[1, 3, 4, 5\]"),
        (DATA[:0], IMAGE, "no samples"),
        (iter([]), IMAGE, "no samples"),
        (np.where(np.arange(12).reshape(12, 1, 1, 1, 1) == 7, np.nan, DATA), IMAGE, r"sample 7\) holds NaN"),
        (DATA.astype(np.uint8), IMAGE, "Add --mean and --std"),
        (DATA.astype(np.int16), IMAGE, "holds int16, but input x takes float32"),
        ((X, X), PAIR, "do not fit input mask"),
        ((X, MASK[:2]), PAIR, r"\[3, 2\] samples"),
        ({"mask": MASK, "other": X}, PAIR, "the model takes x, mask"),
        (X, PAIR, "holds 1 arrays"),
    ],
)
def test_bad_data_names_the_cause(data, inputs, message):
    with pytest.raises(InputError, match=message):
        list(samples_from(data, *inputs))


def test_bad_paths_name_the_cause(tmp_path):
    with pytest.raises(InputError, match="holds no samples"):
        samples_from(tmp_path, *IMAGE)
    with pytest.raises(InputError, match="does not exist"):
        samples_from(tmp_path / "a.npz", *IMAGE)
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(InputError, match="pickled objects"):
        samples_from(tmp_path, *IMAGE)


def test_pictures_and_uint8_arrays_are_normalized_alike(tmp_path):
    pixels = (DATA[:, 0] * 255).astype(np.uint8).transpose(0, 2, 3, 1)
    for index, picture in enumerate(pixels):
        Image.fromarray(picture).save(tmp_path / f"{index}.PNG")
    options = ImageOptions((0.1, 0.2, 0.3), (0.5,))
    expected = ((pixels / 255 - options.mean) / 0.5).astype(np.float32).transpose(0, 3, 1, 2)[:, None]
    assert_holds(samples_from(tmp_path, *IMAGE, options), expected)
    assert_holds(samples_from(pixels, *IMAGE, options), expected)
    assert_holds(samples_from(tmp_path, [((1, 4, 5, 3), torch.uint8)], ["x"]), pixels[:, None])


@pytest.mark.parametrize(("resize", "brightness"), [(None, 0.5), ("crop", 0.5), ("stretch", 0.25), (32, 1.0)])
def test_resize(resize, brightness, tmp_path):
    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[:, 48:80] = 255
    Image.fromarray(pixels).save(tmp_path / "stripe.png")
    ((x,),) = samples_from(tmp_path, [((1, 1, 8, 8), torch.float32)], ["x"], ImageOptions((0,), (1,), resize))
    assert x.mean().item() == pytest.approx(brightness, abs=0.02)


def test_a_broken_picture_is_named(tmp_path):
    (tmp_path / "cat.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(InputError, match=r"cat\.jpg"):
        samples_from(tmp_path, *IMAGE, UNIT_RANGE)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_data(save, tmp_path):
    save(tmp_path / "a.npz", np.ones((500, 1, 20_000), np.float32))
    tracemalloc.start()
    total = sum(x[0, 0].item() for (x,) in samples_from(tmp_path / "a.npz", [((1, 20_000), torch.float32)], ["x"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 500 and peak < 8e6


def test_labels(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf2\r\n0\r\n1\r\n\r\n")
    np.save(tmp_path / "a.npy", [[2], [0], [1]])
    np.savez(tmp_path / "a.npz", x=DATA, labels=[2, 0, 1])
    torch.save(torch.tensor([2, 0, 1]), tmp_path / "a.pt")
    for path in tmp_path.iterdir():
        assert load_labels(path, 3).tolist() == [2, 0, 1]
        with pytest.raises(InputError, match="Give 4"):
            load_labels(path, 4)


def test_labels_may_have_a_spreadsheets_heading(tmp_path):
    (tmp_path / "labels.csv").write_bytes(b'\xef\xbb\xbf"Label"\r\n"2"\r\n"0"\r\n')
    assert load_labels(tmp_path / "labels.csv", 2).tolist() == [2, 0]


@pytest.mark.parametrize(
    "text",
    [
        "class_id\n2\n0\n1",
        'file,label\r\n"a, 9.png",2\r\n"a, 10.png",0\r\nb.png,1\r\n',
        "id;class;name\n0;2;cat\n1;0;dog\n2;1;hen",
        "1.wav 2\n2.wav 0\n3.wav 1\n",
    ],
)
def test_labels_may_be_a_column_of_a_table(text, tmp_path):
    (tmp_path / "truth.csv").write_text(text)
    assert load_labels(tmp_path / "truth.csv", 3).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n10.png,0\n2.png,1", "another order"),
        ("a,b\n0,1\n1,0", "2 columns"),
        ("id,label\n0,1\n1,N/A", "'N/A' among"),
        ("id,name\n0,cat\n1,dog", "0 columns"),
    ],
)
def test_a_table_of_labels_that_could_be_misread_is_refused(text, message, tmp_path):
    (tmp_path / "truth.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_labels(tmp_path / "truth.csv", 2)


def test_pictures_and_sounds_in_other_formats_are_noted(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(4, np.float32))
    for name in ("b.HEIC", "c.heic", "d.mp3", "e.txt"):
        (tmp_path / name).touch()
    notes = notes_on(samples_from(tmp_path, [((4,), torch.float32)], ["x"]))
    assert [note.split(" files")[0] for note in notes] == ["Skipped 2 .heic", "Skipped 1 .mp3"]


def test_an_additive_mask_may_hold_minus_infinity():
    mask = torch.tensor([[0, -torch.inf]])
    assert torch.equal(samples_from(mask, [((1, 2), torch.float32)], ["mask"])[0][0], mask)
