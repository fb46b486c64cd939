"""Fine-tunes a language model for 20 steps, compiled and in eager, and prints both loss curves.

The model and the AdamW step are both compiled. By default the model is a small GPT-2 over bytes,
which is first trained in eager on other text, so nothing is downloaded. On a GPU, name a real one:

    python examples/fine_tune.py distilbert/distilgpt2
"""

import copy
import sys

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import triweld as tw

GENERAL_TEXT = "A ferry leaves the north quay at seven, and the baker has opened by then. " * 8
TASK_TEXT = "A kernel reads each tensor once, and the next one starts when it has ended. " * 8
STEPS, BATCH, LENGTH = 20, 4, 24


def batches(tokens: list[int], count: int, device: str) -> list[torch.Tensor]:
    windows = torch.tensor(tokens, device=device).unfold(0, LENGTH, 1)
    return [windows[torch.randint(len(windows), (BATCH,))] for _ in range(count)]


def train(model: nn.Module, data: list[torch.Tensor], rate: float, compiled: bool) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    forward, update = model, optimizer.step
    if compiled:
        forward = torch.compile(model, backend=tw.backend, options={"fallback": "error"})
        update = torch.compile(update, backend=tw.backend, options={"fallback": "error"})
    losses = []
    for ids in data:
        loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(name: str | None = None) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if name is None:
        config = GPT2Config(
            vocab_size=128,
            n_positions=LENGTH,
            n_embd=32,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        )
        model, tokens, rate = (
            AutoModelForCausalLM.from_config(config),
            list(TASK_TEXT.encode()),
            3e-3,
        )
        train(
            model.to(device),
            batches(list(GENERAL_TEXT.encode()), 100, device),
            rate,
            compiled=False,
        )
    else:
        model, rate = AutoModelForCausalLM.from_pretrained(name).to(device), 5e-5
        tokens = AutoTokenizer.from_pretrained(name)(TASK_TEXT).input_ids
    model.eval()  # Triweld's dropout draws other numbers than eager's, so the curves would part
    data = batches(tokens, STEPS, device)
    eager, triweld = (
        train(copy.deepcopy(model), data, rate, compiled) for compiled in (False, True)
    )
    print("step    eager  triweld")
    for step, (one, other) in enumerate(zip(eager, triweld), 1):
        print(f"{step:4} {one:8.4f} {other:8.4f}")
    return eager, triweld


if __name__ == "__main__":
    main(*sys.argv[1:2])
