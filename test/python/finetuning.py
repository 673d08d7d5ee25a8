"""Tiny model folders and data for `quipc finetune`, and ways to run it."""

import functools
import itertools
import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import torch

VOCABULARY = 320
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORDS = "the lamp was lit at dusk and put out at dawn wind fresh sea moderate oil remaining sixty gallons".split()  # noqa: SIM905

# New processes are forked from one that has imported the libraries, and nothing of quipc.
PROCESSES = multiprocessing.get_context("forkserver")
# Beside bitsandbytes, importing these starts CUDA if there is any, which no fork could then use.
_MODEL_LIBRARIES = [] if torch.cuda.is_available() else ["transformers.models.llama.modeling_llama", "peft"]
PROCESSES.set_forkserver_preload(["torch._dynamo", *_MODEL_LIBRARIES])


def sentences(count, most_words=12, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(2, most_words))) for _ in range(count)]


def tokenizer():
    """Like Llama's, it puts a BOS before a text and no EOS after it. Its padding token is the EOS."""
    import tokenizers
    import transformers

    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(sentences(50), VOCABULARY, special_tokens=["</s>", "<s>", "<|turn|>"], show_progress=False)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def config(kind="llama", **overrides):
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    tokens = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    return transformers.AutoConfig.for_model(
        kind, **{**sizes, **heads, **tokens, "initializer_range": 0.1, **overrides}
    )


def save_model(folder, kind="llama", seed=0, **overrides):
    import transformers

    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config(kind, **overrides)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_texts(path, count, most_words=12):
    return write_rows(path, [{"text": text} for text in sentences(count, most_words)])


def arguments(model, data, out, options, device="cpu"):
    return [str(model), "--data", str(data), "--out", str(out), "--devices", device, *options.split()]


def finetune(*given, **keywords):
    """Runs the command in this process, and returns its exit status."""
    from quipc._command.finetune import finetune as run_command

    return run_command(arguments(*given, **keywords))


def logged(out, name):
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record[name] for record in records if name in record}


def in_new_process(function, *given):
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(function, *given).result()


def probe_logits(model):
    ids = torch.arange(3, 27).view(2, 12).to(model.device)
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits.float().cpu().numpy()


def stock_logits(folder):
    """Also checks that the tokenizer came along, and that no quipc is needed."""
    import sys

    import peft
    import transformers

    is_adapter = (folder / "adapter_config.json").exists()
    loader = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    logits = probe_logits(loader.from_pretrained(folder))
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == CHAT_TEMPLATE
    assert "quipc" not in sys.modules
    return logits


def after_call(patch, owner, name, action):
    """Calls `action(self, *arguments)` whenever that method has returned."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(self, *given, **keywords):
        result = original(self, *given, **keywords)
        action(self, *given)
        return result

    patch.setattr(owner, name, wrapper)


def encode(path, tokenizer, length=400, splits=("train",), **options):
    """The corpus of a file, a folder or a data set, and the encoder that made it."""
    from quipc._data.corpus import read_corpus
    from quipc._data.documents import Encoder
    from quipc._data.sources import find_source

    encoder = Encoder(tokenizer, max(VOCABULARY, len(tokenizer or ())), length, **options)
    corpus = read_corpus([find_source(str(path), splits)], encoder, length, lambda _: None)
    encoder.columns.check_all_were_found()
    return corpus, encoder


def runs_of(tokens, tokenizer):
    """Pairs of whether a stretch has labels, and of its labels' or else its tokens' text."""
    pairs = []
    for token, label in tokens.tolist():
        pairs += [(True, label)] * (label != -100) + [(False, token)] * (label != token)
    return [(key, tokenizer.decode([t for _, t in run])) for key, run in itertools.groupby(pairs, lambda p: p[0])]


def marked(tokens, tokenizer):
    """The text, with the labels in braces."""
    return "".join(f"{{{text}}}" if is_labelled else text for is_labelled, text in runs_of(tokens, tokenizer))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, identity="abc123xyz"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, *required, **parameters):
    properties = {key: {"type": kind, "description": f"The {key}"} for key, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Works the lighthouse", "parameters": schema}}
