"""Models from transformers and timm as people serve them on a CPU: fp32, with random weights."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.workloads import whole_models as models
from benchmarks.workloads.gpu import Resize, Workload
from benchmarks.workloads.pretrained import Unavailable

_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_SMALL_LLAMA = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 6,
    "vocab_size": 49152,
}


def classifier(architecture: str, batch: int = 1) -> Workload:
    x = models.images(batch, layout=torch.contiguous_format)
    return models.image_inference(models.image_model(architecture), x)


def encoder(batch: int, length: int) -> Workload:
    model = models.transformer("BertModel", **_MINILM)
    return models.inference(model, models.hidden_states, models.tokens(batch, length))


def prefill() -> Workload:
    model = models.transformer("LlamaForCausalLM", **_SMALL_LLAMA)
    return models.inference(model, models.last_logits, models.tokens(1, 128))


def language_training() -> Workload:
    model = models.transformer("GPT2LMHeadModel", n_layer=2, n_embd=384, n_head=6)
    return models.training(model, models.language_loss, models.tokens(2, 128))


MODELS: dict[str, Callable[[], Workload]] = {
    "resnet50": partial(classifier, "resnet50"),
    "mobilenetv3": partial(classifier, "mobilenetv3_large_100"),
    "convnext_tiny": partial(classifier, "convnext_tiny"),
    "vit_small": partial(classifier, "vit_small_patch16_224"),
    "minilm_query": partial(encoder, 1, 16),
    "minilm_batch": partial(encoder, 8, 128),
    "llama_prefill": prefill,
    "gpt2_train": language_training,
}


def _reader(architecture: str, batch: int, **config: int) -> Workload:
    call = models.last_logits if architecture.endswith("CausalLM") else models.hidden_states
    model = models.transformer(architecture, **config)
    return models.inference(model, call, models.tokens(batch, 64))


# Tune no rule on these: they show what a user's own model may expect. Each takes a batch size.
_UNTUNED: dict[str, Callable[[int], Workload]] = {
    "fbnet": partial(classifier, "fbnetc_100"),
    "rexnet": partial(classifier, "rexnet_100"),
    "dla34": partial(classifier, "dla34"),
    "pvt": partial(classifier, "pvt_v2_b0"),
    "pit": partial(classifier, "pit_ti_224"),
    "electra": partial(_reader, "ElectraModel"),
    "distilroberta": partial(_reader, "RobertaModel", num_hidden_layers=6),
    "albert": partial(_reader, "AlbertModel", **_BASE),
    "opt": partial(_reader, "OPTForCausalLM"),
    "phi": partial(_reader, "PhiForCausalLM", num_hidden_layers=6, **_BASE),
}
UNTUNED = {f"{name}_{n}": partial(make, n) for n in (1, 16) for name, make in _UNTUNED.items()}


def build(name: str, size: Resize = int) -> Workload:
    if size is not int:
        raise Unavailable("a whole model has no small size")
    return (MODELS | UNTUNED)[name]()
