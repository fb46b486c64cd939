"""Pretrained models from Hugging Face. The language models read real sentences."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.workloads.gpu import Resize, Workload

# Each is longer than 64 tokens, so that a batch is cut to size and has no padding.
PASSAGES = (
    "The ferry left the harbour a little after six, while the fishing boats were still unloading "
    "their catch. Most of the passengers stayed inside with their coffee, but a few stood at the "
    "rail and watched the lighthouse shrink behind them. By the time the island came into view, "
    "the fog had lifted and the sea was almost perfectly calm.",
    "To make a good loaf of bread you need flour, water, salt and a great deal of patience. Mix "
    "the dough in the evening, fold it a few times, and leave it somewhere cool until the morning. "
    "Bake it in a very hot oven with the lid on, then take the lid off and wait until the crust "
    "is dark brown.",
    "A processor can multiply numbers far faster than it can fetch them from memory, so a quick "
    "program keeps its data close at hand. It cuts a large matrix into blocks that fit in the "
    "cache, and does all the work it can on one block before it moves to the next. The arithmetic "
    "is the same, and only the order has changed.",
    "The town council met on Tuesday to discuss the old bridge, which has been closed to traffic "
    "since the spring floods. Engineers said that repairs would take two years and cost nearly as "
    "much as a new crossing. Several shop owners asked for a temporary footbridge, because their "
    "customers now have to drive twelve miles to reach the other side of the river.",
    "Every autumn the geese gather on the lake before they fly south for the winter. They feed in "
    "the empty fields during the day and return to the water at dusk, where foxes cannot reach "
    "them. Then one cold morning the wind turns to the north, the whole flock rises at once, and "
    "the valley is quiet again until the end of March.",
    "My grandmother kept her letters in a wooden box under the stairs, tied in bundles with blue "
    "string. We found them when we cleared the house, and spent a whole weekend reading them "
    "aloud at the kitchen table. None of us had known that she once worked on a ship, or that "
    "she had nearly moved to the other side of the world.",
    "The visitors scored twice in the first ten minutes, and for an hour it looked as if the match "
    "was over. Then the rain began, the pitch turned to mud, and the home side found its courage. "
    "The winning goal came from a defender who had never scored before, and who did not seem to "
    "know which way to run when the crowd roared.",
    "If the printer does not respond, first check that it is switched on and that the cable is "
    "firmly connected at both ends. Open the front cover and remove any paper that is caught "
    "between the rollers. Should the orange light still be flashing after that, turn the machine "
    "off, wait for thirty seconds, and then try to print the test page again.",
)


class Unavailable(RuntimeError):
    """The model cannot be had here, which is no contender's fault."""


class FirstResult(nn.Module):
    """The hidden states or the logits, with no cache of keys and values."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False)[0]


def _language_model(kind: str, name: str, batch: int, length: int) -> Workload:
    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(list(PASSAGES[:batch]), truncation=True, max_length=length)["input_ids"]
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    return Workload(FirstResult(model).eval(), [torch.tensor(tokens).view(batch, length)])


def _resnet18() -> Workload:
    model = importlib.import_module("timm").create_model("resnet18.a1_in1k", pretrained=True)
    return Workload(model.eval(), [torch.randn(4, 3, 224, 224)])


def untrained(name: str, size: Resize) -> Workload:
    """Image models whose speed does not depend on their weights."""
    try:
        create = importlib.import_module("timm").create_model
    except ImportError as error:
        raise Unavailable(f"it could not be loaded: {error}") from error
    if size is not int:
        raise Unavailable("a whole model has no small size")
    if name == "mobilenetv3":
        return Workload(create("mobilenetv3_large_100").eval(), [torch.randn(4, 3, 224, 224)])
    return Workload(create("resnet18", zero_init_last=False), [torch.randn(8, 3, 128, 128)], True)


def _chat_model() -> Workload:
    """Its input is a prompt for `generate`."""
    transformers, name = (
        importlib.import_module("transformers"),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Workload(model, [prompt["input_ids"]])


_LOADERS: dict[str, Callable[[], Workload]] = {
    "minilm": lambda: _language_model("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", 8, 64),
    "distilgpt2": lambda: _language_model("AutoModelForCausalLM", "distilbert/distilgpt2", 1, 32),
    "resnet18": _resnet18,
}
NAMES, CHAT_MODEL, UNTRAINED = list(_LOADERS), "smollm2", ("mobilenetv3", "resnet18_train")


def build(name: str, size: Resize) -> Workload:
    if size is not int:
        raise Unavailable("a pretrained model has no small size")
    try:
        return _chat_model() if name == CHAT_MODEL else _LOADERS[name]()
    except (ImportError, OSError) as error:
        raise Unavailable(f"it could not be loaded: {error}".splitlines()[0]) from error
