"""How long the interpreter takes for a real model: distilgpt2 on 32 tokens, on the CPU."""

import time

import torch
from transformers import AutoModelForCausalLM

import triweld as tw

GOAL_SECONDS = 15


@torch.no_grad()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids = torch.randint(model.config.vocab_size, (1, 32))
    options = {"fallback": "error", "engine": "interpreter"}
    compiled = torch.compile(model, backend=tw.backend, options=options)
    for call in ("first forward, with compiling", f"second forward (goal: {GOAL_SECONDS} s)"):
        start = time.perf_counter()
        logits = compiled(ids).logits
        print(f"{call}: {time.perf_counter() - start:.1f} s")
        torch.testing.assert_close(logits, model(ids).logits, rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main()
