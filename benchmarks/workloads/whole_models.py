"""Models from transformers and timm, at their real widths and with random weights.

A transformer has only a few layers, since more would add compile time and no new kernel. Tensors
are made on the default device. Run or plan a workload inside `matmul_precision(workload)`.
"""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads.gpu import Resize, Workload

BF16, CHANNELS_LAST = torch.bfloat16, torch.channels_last
CLASSES = 1000
SPECIAL_TOKENS, COMMON_TOKENS = 5, 1000  # every vocabulary here has the ids between them


class Task(nn.Module):
    """A model and the way to call it: `call(model, *inputs)` gives one tensor, such as a loss.

    `autocast` is the dtype for `torch.autocast`, if any. `tf32` is read by `matmul_precision`.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Callable[..., Tensor],
        autocast: torch.dtype | None = None,
        tf32: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.call, self.autocast, self.tf32 = model, call, autocast, tf32

    def forward(self, *inputs: Any) -> Tensor:
        if self.autocast is None:
            return self.call(self.model, *inputs)
        with torch.autocast(inputs[0].device.type, self.autocast):
            return self.call(self.model, *inputs)


class AdamWStep(nn.Module):
    """One step of torch's AdamW on a model's weights, with gradients that stay the same."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # A copy of a parameter has no gradient, and a copy of a plain tensor keeps its own.
        self.weights = [x.detach().requires_grad_() for x in model.parameters()]
        self.optimizer = torch.optim.AdamW(self.weights, capturable=self.weights[0].is_cuda)
        self.optimizer.param_groups[0]["lr"] = torch.tensor(1e-4)  # the constructor would read it
        for weight in self.weights:
            weight.grad = torch.randn_like(weight)
            self.optimizer.state[weight] = {
                "step": torch.ones(()),
                "exp_avg": torch.randn_like(weight) / 10,
                "exp_avg_sq": torch.rand_like(weight) + 0.1,
            }

    def forward(self, weights: list[Tensor]) -> None:
        """`weights` are its own. A workload with no result has what it updates as its input."""
        self.optimizer.step()


@contextlib.contextmanager
def matmul_precision(workload: Workload) -> Iterator[None]:
    """Allow tf32 matmuls if the workload asks for them, and otherwise change nothing."""
    before = torch.get_float32_matmul_precision()
    if not getattr(workload.function, "tf32", False):
        yield
        return
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def transformer(architecture: str, **config: Any) -> nn.Module:
    """The class of that name in transformers, with its default config but for `config`."""
    kind = getattr(importlib.import_module("transformers"), architecture)
    return kind(kind.config_class(**{"use_cache": False} | config))


def image_model(architecture: str, **options: Any) -> nn.Module:
    """The model of that name in timm."""
    return importlib.import_module("timm").create_model(architecture, **options)


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(SPECIAL_TOKENS, COMMON_TOKENS, (batch, length))


def padding_mask(batch: int, length: int) -> Tensor:
    """Ones for the tokens of each sequence, of which up to half is padding."""
    return (torch.arange(length) < torch.randint(length // 2, length, (batch, 1))).long()


def images(
    batch: int,
    side: int = 224,
    dtype: torch.dtype = torch.float32,
    layout: torch.memory_format = CHANNELS_LAST,
) -> Tensor:
    return torch.randn(batch, 3, side, side, dtype=dtype).contiguous(memory_format=layout)


def output(model: nn.Module, *inputs: Tensor) -> Tensor:
    return model(*inputs)


def hidden_states(model: nn.Module, ids: Tensor, mask: Tensor | None = None) -> Tensor:
    return model(input_ids=ids, attention_mask=mask).last_hidden_state


def last_logits(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, logits_to_keep=1).logits


def language_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, labels=ids).loss


def class_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x), labels)


def next_logits(model: nn.Module, ids: Tensor, cache: Any) -> Tensor:
    """Decode a token, and rewind the cache so that every call does the same work."""
    logits = model(input_ids=ids, past_key_values=cache, use_cache=True).logits
    for layer in cache.layers:
        layer.cumulative_length.sub_(ids.size(1))
    return logits


def training(
    model: nn.Module, loss: Callable[..., Tensor], *inputs: Any, **precision: Any
) -> Workload:
    """The forward and the backward. `precision` is `Task`'s `autocast` or `tf32`."""
    return Workload(Task(model, loss, **precision).train(), list(inputs), True)


def inference(
    model: nn.Module, call: Callable[..., Tensor], *inputs: Any, **precision: Any
) -> Workload:
    """The forward alone, with no gradients. `precision` is as for `training`."""
    return Workload(Task(model, call, **precision).eval(), list(inputs))


def image_training(model: nn.Module, x: Tensor, **precision: Any) -> Workload:
    """A classifier's training step, with its weights in the layout and dtype of the images."""
    labels = torch.randint(CLASSES, (len(x),))
    return training(_like_images(model, x), class_loss, x, labels, **precision)


def image_inference(model: nn.Module, x: Tensor, **precision: Any) -> Workload:
    """A classifier's forward, with its weights in the layout and dtype of the images."""
    return inference(_like_images(model, x), output, x, **precision)


def decoding(model: Any, batch: int, capacity: int) -> Workload:
    """One token for each sequence, against a static cache that is half full."""
    config = model.config
    cache = importlib.import_module("transformers").StaticCache(config, max_cache_len=capacity)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for layer in range(len(cache.layers)):
        keys, values = torch.randn(2, batch, heads, capacity // 2, width, dtype=model.dtype)
        cache.update(keys, values, layer)
    return inference(model, next_logits, tokens(batch, 1), cache)


def optimizing(model: nn.Module) -> Workload:
    """A step of AdamW alone, with no forward and no backward."""
    step = AdamWStep(model)
    return Workload(step, [step.weights])


def _like_images(model: nn.Module, x: Tensor) -> nn.Module:
    layout = torch.contiguous_format if x.is_contiguous() else CHANNELS_LAST
    return model.to(x.dtype, memory_format=layout)


_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
_T5 = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 2, "decoder_start_token_id": 0}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}

_TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 1001}
_TINY_GPT2 = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 16, "vocab_size": 1001}
_TINY_GPT2 |= {"bos_token_id": 0, "eos_token_id": 0}
_TINY_BERT = _TINY | {"intermediate_size": 48}
_TINY_LLAMA = _TINY_BERT | {"num_key_value_heads": 1}
# What changes in each architecture for a rehearsal.
_SMALL: dict[str, dict[str, Any]] = {
    "GPT2Model": _TINY_GPT2,
    "GPT2LMHeadModel": _TINY_GPT2,
    "BertModel": _TINY_BERT,
    "BertForMaskedLM": _TINY_BERT,
    "LlamaForCausalLM": _TINY_LLAMA,
    "Qwen3MoeForCausalLM": _TINY_LLAMA
    | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
    # Among so few tokens, one that rounds to the other side of a ReLU would move a gradient by 5%.
    "T5ForConditionalGeneration": {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_heads": 2}
    | {"num_layers": 1, "vocab_size": 1001, "feed_forward_proj": "gelu"},
    "resnet50": {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, 8)},
    "convnext_tiny": {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)},
    "vit_base_patch16_224": {"depth": 1, "embed_dim": 32, "num_heads": 2, "img_size": 64},
}


def _builders(is_small: bool) -> dict[str, Callable[[], Workload]]:
    def language(architecture: str, **config: Any) -> nn.Module:
        return transformer(architecture, **config | (_SMALL[architecture] if is_small else {}))

    def vision(architecture: str, **options: Any) -> nn.Module:
        return image_model(architecture, **options | (_SMALL[architecture] if is_small else {}))

    def text(batch: int, length: int) -> Tensor:
        return tokens(min(batch, 2), 16) if is_small else tokens(batch, length)

    def pictures(batch: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return images(2, 64, dtype) if is_small else images(batch, 224, dtype)

    def mixed_training(architecture: str, ids: Tensor, **config: Any) -> Workload:
        return training(language(architecture, **config), language_loss, ids, autocast=BF16)

    def llama(layers: int) -> nn.Module:
        return language("LlamaForCausalLM", num_hidden_layers=layers, **_LLAMA).to(BF16)

    def qwen3_moe() -> nn.Module:
        config = {"num_hidden_layers": 1, "num_experts": 64, "vocab_size": 32000}
        return language("Qwen3MoeForCausalLM", **config).to(BF16)

    def bert(ids: Tensor) -> Workload:
        model = language("BertModel", num_hidden_layers=4).to(BF16)
        return inference(model, hidden_states, ids, padding_mask(*ids.shape))

    def mlp(tf32: bool) -> Workload:
        batch, pixels, width = (24, 20, 32) if is_small else (4096, 784, 1024)
        hidden = nn.Linear(pixels, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        inputs = torch.randn(batch, pixels), torch.randint(10, (batch,))
        return training(
            nn.Sequential(*hidden, nn.Linear(width, 10)), class_loss, *inputs, tf32=tf32
        )

    capacity = 16 if is_small else 2048
    return {
        "resnet50_train": lambda: image_training(vision("resnet50"), pictures(64), autocast=BF16),
        "gpt2_train": lambda: mixed_training(
            "GPT2LMHeadModel", text(8, 1024), n_layer=4, **_NO_DROPOUT
        ),
        "bert_train": lambda: mixed_training("BertForMaskedLM", text(16, 512), num_hidden_layers=4),
        "llama_train": lambda: training(llama(2), language_loss, text(2, 2048)),
        "t5_train": lambda: mixed_training(
            "T5ForConditionalGeneration", text(8, 512), dropout_rate=0.0, **_T5
        ),
        "qwen3_moe_train": lambda: training(qwen3_moe(), language_loss, text(2, 2048)),
        "vit_train": lambda: image_training(
            vision("vit_base_patch16_224", depth=4), pictures(64), autocast=BF16
        ),
        "resnet50": lambda: image_inference(vision("resnet50"), pictures(128, BF16)),
        "convnext_tiny": lambda: image_inference(vision("convnext_tiny"), pictures(64, BF16)),
        "bert_batch": lambda: bert(text(64, 256)),
        "bert_one": lambda: bert(text(1, 128)),
        "llama_prefill": lambda: inference(llama(4), last_logits, text(1, 2048)),
        "llama_decode": lambda: decoding(llama(4), 1, capacity),
        "llama_decode_32": lambda: decoding(llama(4), 3 if is_small else 32, capacity),
        "adamw": lambda: optimizing(language("GPT2Model", n_layer=6)),
        "mlp_fp32_train": lambda: mlp(tf32=False),
        "mlp_tf32_train": lambda: mlp(tf32=True),
    }


NAMES = list(_builders(is_small=False))


def build(name: str, size: Resize = int) -> Workload:
    """The model at its real size, or with any other `size` a tiny one of the same architecture."""
    return _builders(is_small=size is not int)[name]()


def without_data(build: Callable[[], Workload], on_the_cpu: bool = False) -> Workload:
    """What `build` gives, with no weights drawn, for `tw.explain` to plan.

    Its tensors are on the meta device. torch has no autocast there, so a task that needs it gets
    CPU tensors, and the memory of its weights is never touched.
    """
    with torch.device("meta"):
        function, inputs, train = build()
    if isinstance(function, Task) and (on_the_cpu or function.autocast is not None):
        function = _unwritten_on_the_cpu(function)
        inputs = [torch.ones_like(x, device="cpu") for x in inputs]  # tokens may be looked up
    return Workload(function, inputs, train)


def _unwritten_on_the_cpu(module: nn.Module) -> nn.Module:
    """Like `to_empty`, which would untie an embedding from the head."""
    tensors = *module.parameters(), *module.buffers()
    empty = {id(x): torch.empty_like(x, device="cpu") for x in tensors}
    empty |= {id(x): nn.Parameter(empty[id(x)], x.requires_grad) for x in module.parameters()}
    return copy.deepcopy(module, empty)


def on_meta(name: str) -> Workload:
    """At full size, with no data."""
    return without_data(lambda: build(name))
