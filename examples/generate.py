"""Quantise a pretrained language model in plain torch, compile it, and generate text.

    python examples/generate.py "Why is the sky blue?"

It downloads SmolLM2-135M-Instruct from Hugging Face, and needs `transformers`.
"""

import sys
import time

import torch
import transformers
from torch import Tensor, nn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64


class Int8Linear(nn.Module):
    """Each row of the weight is rounded to 8 bits, and has a scale of its own."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.scales = nn.Buffer(layer.weight.detach().abs().amax(1) / 127)
        self.codes = nn.Buffer((layer.weight.detach() / self.scales[:, None]).round().char())

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.codes.to(x.dtype).T * self.scales


def quantise(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and layer.bias is None:
            model.set_submodule(name, Int8Linear(layer))


def main(question: str = "Why is the sky blue?") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    settings = {"max_new_tokens": TOKENS, "do_sample": False, "cache_implementation": "static"}

    def answer(label: str) -> None:
        for _ in range(2):  # the first round compiles
            start = time.perf_counter()
            tokens = model.generate(**prompt.to(device), **settings, disable_compile=True)
            new = tokens[0, prompt["input_ids"].size(1) :].tolist()
        print(f"{label}: {len(new) / (time.perf_counter() - start):.1f} tokens a second")
        print(tokenizer.decode(new, skip_special_tokens=True), end="\n\n")

    answer("Eager, fp32")
    quantise(model)
    model.forward = torch.compile(model.forward, backend="triweld", dynamic=False)
    answer("Triweld, int8 weights")


if __name__ == "__main__":
    main(*sys.argv[1:])
