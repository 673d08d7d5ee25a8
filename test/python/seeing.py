"""Tiny stock models that see images, with their processors, and chats for them."""

import functools
import io

import numpy as np
import torch
import transformers
from PIL import Image

import finetuning
import tiny_models
from finetuning import say
from quipc._data.corpus import read_corpus
from quipc._data.image_chats import ImageEncoder
from quipc._data.image_processor import ImageProcessor
from quipc._data.sources import find_source

LAYER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYER | {"vocab_size": 336, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "eos_token_id": 0}
TOWER = LAYER | {"image_size": 16, "patch_size": 4}
GEMMA_4 = {"global_head_dim": 16, "vocab_size_per_layer_input": 336, "hidden_size_per_layer_input": 8}

CONFIGS = {
    "llava": {"text_config": TEXT, "vision_config": TOWER | {"num_hidden_layers": 2}},
    "gemma3": {"text_config": TEXT, "vision_config": TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": TEXT | GEMMA_4 | {"use_bidirectional_attention": "vision"},
        "vision_config": LAYER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2},
    },
    "idefics3": {"text_config": TEXT, "vision_config": TOWER, "pad_token_id": 0},
    **tiny_models.seeing_qwens(TEXT, patch=4, mrope_section=[2, 3, 3]),
}
SPECIAL = {"image_token": "<pixels>", "boi_token": "<begin>", "eoi_token": "<end>"}
SPECIAL |= {"video_token": "<film>", "audio_token": "<sound>", "boa_token": "<hush>", "eoa_token": "<done>"}


def template(image):
    return (
        "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}"
        "{% endif %}{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    ).replace("IMAGE", image)


@functools.cache
def processor_of(family):
    t, core = transformers, finetuning.tokenizer().backend_tokenizer
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = t.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=SPECIAL, **ends)
    square = {"height": 16, "width": 16}
    if family == "llava":
        images = t.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=square)
        return t.LlavaProcessor(images, tokenizer, 4, "default", template("<pixels>\\n"), num_additional_image_tokens=1)
    if family == "gemma3":
        return t.Gemma3Processor(t.Gemma3ImageProcessor(size=square), tokenizer, template("<begin>"), 4)
    if family == "gemma4":
        parts = t.Gemma4AudioFeatureExtractor(), t.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70)
        return t.Gemma4Processor(*parts, tokenizer, t.Gemma4VideoProcessor(), template("<pixels>"))
    if family == "idefics3":
        images = t.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return t.Idefics3Processor(images, tokenizer, 4, template("<image>"))
    images = t.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2048})
    kind = {"qwen2_vl": t.Qwen2VLProcessor, "qwen2_5_vl": t.Qwen2_5_VLProcessor}.get(family, t.Qwen3VLProcessor)
    return kind(images, tokenizer, t.Qwen2VLVideoProcessor(), template("<begin><pixels><end>"))


def save_model(folder, family):
    own = processor_of(family)
    token = own.tokenizer.convert_tokens_to_ids("<image>" if family == "idefics3" else "<pixels>")
    name = "image_token_index" if family in ("llava", "gemma3") else "image_token_id"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family], **{name: token})
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Gemma 3's projection starts at zero, and small weights would hide wrong positions
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    model.save_pretrained(folder)
    own.save_pretrained(folder)
    return folder


def read(path, processor=None, placeholder=None, *, length=64, positions=None, most_pixels=None):
    processor = processor or processor_of("qwen3_vl")
    images = ImageProcessor(processor, placeholder or processor.tokenizer.image_token_id, most_pixels)
    processor.tokenizer.chat_template = processor.chat_template
    encoder = ImageEncoder(processor.tokenizer, 400, length, load_processor=lambda: images, positions=positions)
    corpus = read_corpus([find_source(str(path), ["train"])], encoder, length, lambda _: None)
    encoder.refuse_spelled_placeholders()
    return corpus, images


def picture(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def asking(*parts):
    return say("user", [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts])


def write_chats(folder, count):
    """With none, one or two images, of many sizes, before and after the question."""
    rows, texts = [], iter(finetuning.sentences(2 * count, 5))
    for row in range(count):
        parts = [next(texts)]
        for index in range((row + 1) % 3):
            picture(row + index, (16 + 8 * (row % 4), 40 - 8 * ((row + index) % 4))).save(folder / f"{row}-{index}.png")
            parts.insert(2 * index, {"type": "image", "image": f"{row}-{index}.png"})
        rows.append({"messages": [asking(*parts), say("assistant", next(texts))]})
    return finetuning.write_rows(folder / "chats.jsonl", rows), rows


def stock_batch(own, row, folder):
    """As transformers makes it for inference, with labels on the reply and its stop token."""
    question, _ = messages = row["messages"]
    images = [Image.open(folder / part["image"]) for part in question["content"] if part["type"] == "image"]

    def encode(messages, **options):
        text = own.apply_chat_template(messages, **options).removesuffix("" if options else "\n")
        return own(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")

    batch, prompt = dict(encode(messages)), encode([question], add_generation_prompt=True)["input_ids"]
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, : prompt.shape[1]] = -100
    return batch


def stock_loss(model, own, rows, folder):
    """The mean over all labels, with each row alone."""
    batches = [stock_batch(own, row, folder) for row in rows]
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    losses = (model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss for batch in batches)
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
