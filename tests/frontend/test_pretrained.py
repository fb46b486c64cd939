"""Published models, on real inputs, with no fallback."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import triweld as tw
from tests.helpers import DEVICE, compiled

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.pretrained

SENTENCES = ["The lighthouse keeper counted the ships until dawn.", "Bread needs time."]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def load(kind, name, **options):
    model = getattr(transformers, kind).from_pretrained(name, **options).to(DEVICE).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)


def assert_only_attention_is_left_to_torch(report, linear_layers):
    assert report.fallbacks == []
    assert all("attention" in name for name in report.library_calls)
    schedules = (each for kernel in report.kernels for each in kernel._launch.kernel.schedules)
    assert sum(each.nest.kind == "matmul" for each in schedules) == linear_layers


@pytest.mark.sampled(1)
def test_minilm_embeds_padded_sentences(engine):
    model, tokenizer = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt").to(DEVICE))
    got, want = compiled(model)(**batch), model(**batch)
    torch.testing.assert_close(got.last_hidden_state, want.last_hidden_state, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(got.pooler_output, want.pooler_output, rtol=1e-3, atol=1e-3)
    assert_only_attention_is_left_to_torch(tw.explain(model, kwargs=batch), 6 * 6 + 1)


def test_distilgpt2_gives_eagers_logits(native):
    model, tokenizer = load("AutoModelForCausalLM", "distilbert/distilgpt2")
    ids = tokenizer(" ".join(SENTENCES * 3), return_tensors="pt").input_ids[:, :32].to(DEVICE)
    assert ids.shape == (1, 32)
    torch.testing.assert_close(compiled(model)(ids).logits, model(ids).logits, rtol=1e-3, atol=1e-3)
    assert_only_attention_is_left_to_torch(tw.explain(model, ids, gemm="triton"), 6 * 4 + 1)


@pytest.mark.sampled(0)
def test_distilgpt2_generates_eagers_tokens(native):
    model, tokenizer = load("AutoModelForCausalLM", "distilbert/distilgpt2")
    prompt = tokenizer("The lighthouse keeper", return_tensors="pt").to(DEVICE)
    options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    want = model.generate(**prompt, **options)
    model.forward = compiled(model.forward, dynamic=None, fullgraph=False)
    assert model.generate(**prompt, **options).tolist() == want.tolist()


@pytest.mark.sampled(0)
def test_smollm2_in_bf16_predicts_eagers_next_tokens(native):
    model, tokenizer = load(
        "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16
    )
    ids = tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt").input_ids.to(
        DEVICE
    )
    got, want = compiled(model)(ids).logits[0], model(ids).logits[0]
    assert got.dtype == torch.bfloat16
    assert got.argmax(-1).tolist() == want.argmax(-1).tolist()
    assert tokenizer.decode(got[-1].argmax()) == " Friday"


def test_resnet18_gives_eagers_top_classes(native):
    model = (
        pytest.importorskip("timm")
        .create_model("resnet18.a1_in1k", pretrained=True)
        .to(DEVICE)
        .eval()
    )
    rows, columns = np.mgrid[:224, :224]
    planes = [
        np.sin(rows / 7),
        np.sign(np.sin(columns / 11)),
        np.cos(np.hypot(rows - 112, columns - 112) / 5),
    ]
    image = torch.tensor(np.stack(planes), dtype=torch.float32, device=DEVICE)[None]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got, want = compiled(model)(image), model(image)
    assert got.topk(5).indices.tolist() == want.topk(5).indices.tolist()
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


def test_smollm2_generates_eagers_tokens_from_a_static_cache(native):
    """With int8 weights, and only its first layers, since each takes a while to trace."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load("AutoModelForCausalLM", name, dtype=torch.float32, num_hidden_layers=3)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))["quantise"](model)
    prompt = tokenizer("The lighthouse keeper", return_tensors="pt").to(DEVICE)
    options = {"do_sample": False, "cache_implementation": "static", "disable_compile": True}
    generate = functools.partial(model.generate, **prompt, **options, max_new_tokens=8)
    want = generate()
    model.forward = compiled(model.forward)
    before = counters["stats"]["unique_graphs"]
    assert generate().tolist() == generate().tolist() == want.tolist()
    assert counters["stats"]["unique_graphs"] - before == 2  # for the prompt, and for a token
