"""The examples for Hugging Face's libraries give what they give in eager, on tiny models."""

import contextlib
import http.client
import json
import runpy
import threading
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from triweld.compiler import executable

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.usefixtures("native")

TINY = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def published(folder, kind, **config):
    """A folder such as the hub has, with a model of random weights and a tokenizer of words."""
    kind(kind.config_class(**TINY | config)).save_pretrained(folder)
    words = "<pad> <other> the The a and of is in to for at , . time bread boat ferry"
    vocabulary = {word: k for k, word in enumerate(words.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<other>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    fast.add_tokens([f"word{k}" for k in range(len(vocabulary), TINY["vocab_size"])])
    fast.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def llama(tmp_path):
    return published(tmp_path / "llama", transformers.LlamaForCausalLM, eos_token_id=None)


@pytest.fixture
def bert(tmp_path):
    """With no dropout, since Triweld's draws other numbers than eager's."""
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return published(tmp_path / "bert", transformers.BertForSequenceClassification, **rates)


@pytest.fixture
def plans(monkeypatch):
    """Every plan that is loaded. Dynamo starts with no graph, and counts them from zero."""
    loaded, load = [], executable.Executable._load
    monkeypatch.setattr(
        executable.Executable, "_load", lambda *given: loaded.append(given) or load(*given)
    )
    torch.compiler.reset()
    counters["stats"].clear()
    return loaded


def test_the_trainer_follows_eager_and_saves_a_plain_checkpoint(llama, plans, tmp_path):
    pytest.importorskip("accelerate")
    main = example("with_trainer")["main"]
    with torch.compiler.set_stance("force_eager"):
        eager = main(llama, str(tmp_path / "eager"))
    trainer = main(llama, str(tmp_path / "triweld"))
    assert counters["stats"]["unique_graphs"] == 1 and plans
    for figure in ("loss", "grad_norm"):
        got, want = ([x[figure] for x in each.state.log_history[:6]] for each in (trainer, eager))
        assert got == pytest.approx(want, rel=1e-4)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "triweld/checkpoint-6")
    want = eager.model.cpu().state_dict()
    torch.testing.assert_close(saved.state_dict(), want, rtol=0, atol=1e-5)


def test_a_loop_with_accelerate_follows_eager(bert, plans):
    main = example("with_accelerate")["main"]
    with torch.compiler.set_stance("force_eager"):
        want = main(bert)
    assert main(bert) == pytest.approx(want, rel=1e-4)
    assert counters["stats"]["unique_graphs"] == 1 and plans
    assert sum(want[3:]) < sum(want[:3])


def test_prompts_of_any_length_share_two_graphs(llama, plans):
    main = example("varying_prompts")["main"]
    with torch.compiler.set_stance("force_eager"):
        want = main(llama)
    assert main(llama) == want
    assert counters["stats"]["unique_graphs"] == len(plans) == 2


@contextlib.contextmanager
def serving(server):
    """A function that posts to `server`, and gives the status and the body of its reply."""

    def post(content):
        with contextlib.closing(http.client.HTTPConnection(*server.server_address)) as connection:
            connection.request("POST", "/", json.dumps(content))
            reply = connection.getresponse()
            return reply.status, reply.read()

    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield post
        finally:
            server.shutdown()


def test_the_exported_encoder_serves_eagers_vectors(bert, tmp_path):
    recipe, folder = example("sentence_encoder"), str(tmp_path / "encoder")
    recipe["export"](folder, bert)
    eager = recipe["SentenceEncoder"](transformers.AutoModel.from_pretrained(bert))
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    cut = {"truncation": True, "max_length": recipe["MOST_TOKENS"]}
    with serving(recipe["server"](folder, "0")) as post:
        for sentences in (["bread"], ["The ferry is a boat.", "time", "the bread " * 200]):
            given = tokenizer(sentences, padding=True, return_tensors="pt", **cut)
            got = torch.tensor(json.loads(post(sentences)[1]))
            torch.testing.assert_close(got, eager(given.input_ids, given.attention_mask))
        status, body = post(["bread"] * 65)
        assert status == 400 and b"the size batch is 65" in body
