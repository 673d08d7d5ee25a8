"""How `quipc finetune` reads chats with images, and bounds the shapes of their batches."""

import base64
import json
import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import ExifTags, Image

import finetuning
import quipc
import seeing
from finetuning import say
from quipc._data.batches import Order, Rows
from quipc._data.image_batches import MOST_SHAPES, ImageArrangement, ImageCollator
from seeing import asking, processor_of, read

pytest.importorskip("torchvision", reason="transformers' processors need it")

REPLY, MARK = say("assistant", "dusk"), {"type": "image"}
PNG = seeing.png(seeing.picture(0))
ENCODED = base64.b64encode(PNG).decode()


@pytest.fixture
def write(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a b.png").write_bytes(PNG)
    (tmp_path / "a.png").write_bytes(PNG)
    return lambda *rows: finetuning.write_rows(tmp_path / "a.jsonl", rows)


def chat(*parts, **columns):
    return {"messages": [asking(*parts), REPLY], **columns}


@pytest.mark.parametrize("family", ["llava", "gemma3", "idefics3", "qwen3_vl"])
def test_tokens_and_labels_are_the_processors(tmp_path, family):
    (data, rows), processor = seeing.write_chats(tmp_path, 3), processor_of(family)
    corpus, _ = read(data, processor, processor.image_token_id if family == "idefics3" else None)
    for index, row in enumerate(rows):
        expected = seeing.stock_batch(processor, row, tmp_path)
        assert corpus[index][:-1].tolist() == torch.cat([expected["input_ids"], expected["labels"]]).T.tolist()


SPELLINGS = {
    "TRL": chat(MARK, "lamp", images=["a.png"]),
    "one image": chat(MARK | {"text": None}, "lamp", image="pictures/a b.png"),
    "Windows": chat(MARK, "lamp", Images=["pictures\\a b.png"]),
    "by index": chat(MARK | {"index": 0}, "lamp", images=[{"path": "a.png", "bytes": None}]),
    "no place": chat("lamp", images='["a.png"]'),
    "path": chat(MARK | {"path": "a.png"}, "lamp"),
    "untyped": chat({"image": "a.png"}, "lamp"),
    "OpenAI": chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}, "lamp"),
    "Anthropic": chat(MARK | {"source": {"type": "base64", "data": ENCODED}}, "lamp"),
    "Ollama": {"messages": [say("user", "lamp", images=[ENCODED]), REPLY]},
    "LLaVA": {"image": "a.png", "conversations": [{"from": "human", "value": "<image>\nlamp"}, REPLY]},
    "Alpaca": {"instruction": "<image>lamp", "output": "dusk", "images": ["a.png"]},
    "prompt": {"prompt": [asking(MARK, "lamp")], "completion": [REPLY], "image": "a.png"},
    "as text": {"messages": json.dumps(chat(MARK, "lamp")["messages"]), "image": "a.png"},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_row(write, spelling):
    corpus, _ = read(write(SPELLINGS[spelling]))
    text = finetuning.marked(corpus[0], processor_of("qwen3_vl").tokenizer)
    assert text == f"<s><|turn|>user\n<begin>{'<pixels>' * 6}<end>lamp</s>\n<|turn|>assistant\n{{dusk</s>}}\n"
    assert corpus.pictures[0][0].file.read() == PNG


def test_parquet_holds_the_bytes_and_the_digest_follows_them(write, tmp_path):
    row = {"messages": [say("user", "<image>lamp"), REPLY], "images": [{"bytes": PNG, "path": "gone.png"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    corpus, images = read(data := write(SPELLINGS["TRL"]))
    assert read(tmp_path / "a.parquet")[0].digest == corpus.digest
    seeing.picture(1).save(tmp_path / "a.png")
    assert read(data)[0].digest != corpus.digest
    with pytest.raises(quipc.InputError, match=r"line 1, image 1: .*a\.png has changed since the run began"):
        images.load(corpus.pictures[0][0])


def test_a_photo_is_turned_upright_and_scaled_in_proportion(write, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    seeing.picture(0, (64, 32)).convert("L").save(tmp_path / "b.jpg", exif=exif)
    corpus, images = read(write(chat("lamp", image="b.jpg")), most_pixels=512)
    assert images.process(images.load(corpus.pictures[0][0])).grid == (1, 8, 4)
    assert "1 images scaled down" in str(corpus)


@pytest.mark.parametrize(("most_pixels", "tiles"), [(100, 1), (1023, 1), (1024, 5), (10**6, 5)])
def test_fewer_pixels_are_fewer_tiles_for_a_processor_that_enlarges(write, tmp_path, most_pixels, tiles):
    processor = processor_of.__wrapped__("idefics3")
    seeing.picture(0, (40, 40)).save(tmp_path / "b.png")
    row = write(chat("lamp", image="b.png"))
    corpus, images = read(row, processor, processor.image_token_id, most_pixels=most_pixels)
    processor.save_pretrained(tmp_path / "saved")
    pixels = images.process(images.load(corpus.pictures[0][0])).units["pixel_values"]
    assert len(pixels) == tiles
    unscaled = processor.image_processor(Image.open(tmp_path / "b.png"), return_tensors="pt")
    assert pixels.equal(unscaled["pixel_values"][0])
    assert type(processor).from_pretrained(tmp_path / "saved").image_processor.size == processor.image_processor.size


def test_the_length_limit_counts_the_text_and_cuts_no_image(write):
    row = {"messages": [asking(MARK, "lamp"), REPLY, asking(MARK), REPLY], "images": ["a.png"] * 2}
    whole, _ = read(write(row))
    second = whole.pictures[0][1].start - 6
    for length, images in ((second, 1), (second + 1, 2)):
        corpus, _ = read(write(row), length=length)
        assert len(corpus.pictures[0]) == images
        assert corpus[0].tolist() == whole[0][: length + 6 * images].tolist()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(MARK, image="gone.png"), r", image 1: there is no file gone\.png in .* or in the working folder"),
        (chat(MARK, image="pictures"), ", image 1: there is no file pictures"),
        (chat(MARK, MARK, images=["a.png", "a.jsonl"]), r", image 2: .*a\.jsonl is not an image"),
        (chat(image=base64.b64encode(PNG[:200]).decode()), ", image 1: it cannot be read as an image: .*truncated"),
        (chat(image="data:image/png;base64,abc"), ", image 1: its data is not valid base64"),
        (chat(image="https://example.invalid/a.png"), ", image 1: .* is an address, and quipc fetches none"),
        (chat(image=3), ", image 1: it must be a path, or an image's bytes, not 3"),
        (chat(image=base64.b64encode(seeing.png(seeing.picture(0, (900, 2)))).decode()), ", image 1: it has 900 x 2"),
        (chat(MARK, MARK, image="a.png"), ": its messages have 2 places for an image, but its column images has 1"),
        (chat(MARK, images=["a.png"] * 2), ": its messages have 1 place for an image, but its column images has 2"),
        (chat(MARK, "<pixels>", image="a.png"), ": it has 1 image, but its text has <pixels> 2 times"),
        (chat("<pixels>"), ": it has no image, but its text has <pixels>"),
        (chat(MARK, "lamp " * 40, image="a.png"), r": it has \d+ tokens with its images, and the model has only 50"),
        (
            {"messages": [asking("a"), say("assistant", [MARK])], "image": "a.png"},
            ": message 2 is a reply with an image",
        ),
        ({"text": "lamp", "image": "a.png"}, ": it has an image, which only a chat can hold"),
        (chat("lamp", video="a.mp4"), ": it has video"),
    ],
)
def test_a_bad_row_is_named(write, row, message):
    with pytest.raises(quipc.InputError, match=rf"a\.jsonl, line 2{message}"):
        read(write(SPELLINGS["TRL"], row), positions=50)


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_long_run_has_a_few_shapes_that_hold_every_step(write, is_joined):
    sizes = np.random.default_rng(0).integers(1, 12, size=(30, 2)).tolist()
    rows = [chat("lamp " * words**2, images=["a.png"] * (count - 1)) for words, count in sizes]
    corpus, images = read(write(*rows), processor_of("llava"), length=256)
    training, held_out = (Rows(corpus, own, None, None) for own in np.split(np.arange(30), [24]))
    order, steps = Order(training, 2, 0, shuffle=True), 6000
    arrangement = ImageArrangement(order, steps, held_out, ImageCollator(images, None, is_joined))
    assert 1 < len(arrangement.shapes) <= MOST_SHAPES
    assert {arrangement.shape_of(step) for step in range(240)} == set(arrangement.shapes)
    batches = [
        *map(arrangement.training_batch, range(12)),
        *map(arrangement.validation_batch, range(len(arrangement.validation))),
    ]
    assert sum(int((batch.tensors["targets"] != -100).sum()) for batch in batches) == corpus.labels
    for tensors in (batch.tensors for batch in batches):
        assert (tensors["input_ids"] == images.placeholder).sum() == 16 * math.prod(tensors["pixel_values"].shape[:2])
