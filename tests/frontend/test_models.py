"""Small configurations of real architectures: inference and a training step, with no fallback."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, compiled

hf = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def text(length=11):
    ids = torch.randint(3, 97, (2, length))
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def pictures(side):
    return {"pixel_values": torch.randn(4, 3, side, side), "labels": torch.tensor([0, 1, 1, 0])}


def gpt2():
    config = hf.GPT2Config(
        vocab_size=97,
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_positions=32,
        bos_token_id=0,
        eos_token_id=0,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    return hf.GPT2LMHeadModel(config), text()


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=97, **SIZES, **NO_DROPOUT)), text()


def llama():
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=97, num_key_value_heads=2, **SIZES)
    ), text()


def t5():
    config = hf.T5Config(
        vocab_size=97,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    return hf.T5ForConditionalGeneration(config), text() | {"labels": text(7)["labels"]}


def vit():
    config = hf.ViTConfig(image_size=24, patch_size=8, **SIZES, **NO_DROPOUT)
    return hf.ViTForImageClassification(config), pictures(24)


class ResNet18(torch.nn.Module):
    def __init__(self):
        super().__init__()
        timm = pytest.importorskip("timm")
        self.network = timm.create_model(
            "resnet18", num_classes=2, channels=(8, 8, 16, 16), zero_init_last=False
        )

    def forward(self, pixel_values, labels):
        logits = self.network(pixel_values)
        return {"logits": logits, "loss": F.cross_entropy(logits, labels)}


def resnet18():
    return ResNet18(), pictures(64)


@pytest.fixture(params=[gpt2, bert, llama, t5, vit, resnet18])
def case(request):
    model, inputs = request.param()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield model.to(DEVICE), {name: x.to(DEVICE) for name, x in inputs.items()}


@pytest.mark.sampled(2)
def test_inference(case, native):
    model, inputs = case
    with torch.no_grad():
        got, want = compiled(model.eval(), fullgraph=False)(**inputs), model(**inputs)
    for name in ("logits", "loss"):
        torch.testing.assert_close(got[name], want[name], rtol=1e-4, atol=1e-4)


@pytest.mark.sampled(3)
def test_training_step(case, engine):
    eager, inputs = case
    twin = copy.deepcopy(eager.train())
    losses = [run(**inputs)["loss"] for run in (compiled(twin, fullgraph=False), eager)]
    torch.testing.assert_close(*losses, rtol=1e-5, atol=1e-5)
    for loss in losses:
        loss.backward()
    gradients = ({name: p.grad for name, p in model.named_parameters()} for model in (twin, eager))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(twin.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("build", [gpt2, llama])
@pytest.mark.sampled(0)
def test_one_dynamic_graph_trains_at_new_lengths(build, native):
    eager = build()[0].to(DEVICE)
    twin = copy.deepcopy(eager)
    run = compiled(twin, dynamic=True, fullgraph=False)
    for length, stance in ((11, "default"), (19, "fail_on_recompile")):
        inputs = {name: x.to(DEVICE) for name, x in text(length).items()}
        with torch.compiler.set_stance(stance):
            run(**inputs).loss.backward()
        eager(**inputs).loss.backward()
        gradients = ([p.grad for p in model.parameters()] for model in (twin, eager))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
