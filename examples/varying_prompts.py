"""Generate text from prompts of any length, with no compile for each length.

    python examples/varying_prompts.py [model]

The first answer takes a minute or two, and compiles two graphs: one that reads a prompt, and one
that makes a token. They serve all later prompts. Batches of several prompts would take two more.
"""

import sys
import time

import torch
import transformers

PROMPTS = [
    "The lighthouse keeper opened the door and",
    "Once upon a time",
    "To make a good loaf of bread you need flour, water, salt and a great deal of patience. Mix "
    "the dough in the evening, fold it a few times, and",
    "The ferry left the harbour a little after six, while the fishing boats were",
]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> list[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    # In place: `torch.compile(model).generate` would call the model that is not compiled.
    model.compile(backend="triweld", dynamic=True)

    texts = []
    for prompt in PROMPTS:
        given, start = tokenizer(prompt, return_tensors="pt").to(device), time.perf_counter()
        tokens = model.generate(**given, max_new_tokens=24, do_sample=False)
        texts.append(tokenizer.decode(tokens[0], skip_special_tokens=True))
        print(f"{time.perf_counter() - start:.1f} s: {texts[-1]}")
    return texts


if __name__ == "__main__":
    main(*sys.argv[1:])
