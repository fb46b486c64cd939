"""Small models of transformers and timm have eager's gradients once they are captured."""

import copy

import pytest
import timm
import torch
import transformers
from torch import nn

import triweld as tw
from tests.helpers import DEVICE, sample

pytestmark = pytest.mark.usefixtures("native")
_SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 40}
_SMALL |= {"num_hidden_layers": 1, "pad_token_id": 0, "use_cache": False}


class Language(nn.Module):
    def __init__(self, name, **config):
        super().__init__()
        kind = getattr(transformers, name)
        self.model = kind(kind.config_class(**config))

    def forward(self, ids):
        return self.model(input_ids=ids, attention_mask=ids != 0)[0]


def language(name, **config):
    """The ids repeat, and some are padding."""
    ids = torch.tensor([[3, 3, 7, 1, 9, 0], [5, 39, 5, 0, 0, 0]])
    return lambda: (Language(name, **_SMALL | config), ids)


def vision(name, **config):
    def build():
        images = sample(3, 3, 32, 32).cpu()
        images[0, :, :16], images[1, :, 16:], images[2, 0, 3, 4] = 0, 6, 100
        return timm.create_model(name, num_classes=5, **config), images

    return build


MODELS = {
    "bert": language("BertForMaskedLM"),
    "gpt2": language("GPT2LMHeadModel"),
    "llama": language("LlamaForCausalLM", num_key_value_heads=1),
    "bloom": language("BloomForCausalLM"),  # its GELU is an autograd.Function
    "t5": language("T5EncoderModel", d_kv=8, d_ff=32),
    "deberta": language("DebertaV2Model", relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "resnet": vision("resnet10t", channels=(8, 8, 16, 16)),
    "mobilenet": vision("mobilenetv3_small_050"),
    "convnext": vision("convnext_atto", depths=(1, 1, 1, 1), dims=(8,) * 4, drop_path_rate=0.5),
    "vit": vision("vit_tiny_patch16_224", img_size=32, depth=2, embed_dim=24, drop_path_rate=0.5),
}
QUICK = ("bert", "vit")


def assert_close_in_norm(got, want):
    """A gradient that is zero but for rounding is held to the size of the others."""
    assert {name for name, x in got.items() if x is None} == {
        name for name, x in want.items() if x is None
    }
    floor = max(x.norm() for x in want.values() if x is not None) * 1e-5
    for name, x in want.items():
        assert x is None or (got[name] - x).norm() <= 1e-3 * x.norm() + floor, name


def gradients_of(model, x, upstream):
    model.zero_grad()
    model(x).backward(upstream)
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.sampled(0)) for x in MODELS]
)
def test_a_model_has_eagers_gradients_by_both_ways_and_in_both_modes(name):
    model, x = (each.to(DEVICE) for each in MODELS[name]())
    upstream = torch.randn_like(model.eval()(x))
    want = gradients_of(model, x, upstream)

    b = tw.NetBuilder()
    y = b.call(tw.capture(model, x), b.create_input(x.dtype, x.shape))
    step = b.build(b.grad(y, [b.get_parameter(name) for name in want], b.constant(upstream)))
    with_zeros = {
        name: 0 * weight if want[name] is None else want[name]
        for name, weight in model.named_parameters()
    }
    assert_close_in_norm(dict(zip(want, tw.compile(step)(x))), with_zeros)

    layer = tw.as_module(tw.capture(model.train(), x))
    assert_close_in_norm(gradients_of(layer.eval(), x, upstream), want)

    state, twin = torch.get_rng_state(), copy.deepcopy(model)
    in_training = gradients_of(twin, x, upstream)
    if DEVICE.type == "cpu" and torch.equal(state, torch.get_rng_state()):  # it draws nothing
        assert_close_in_norm(gradients_of(layer.train(), x, upstream), in_training)
        torch.testing.assert_close(
            dict(layer.state_dict()), dict(twin.state_dict()), rtol=1e-3, atol=1e-4
        )
