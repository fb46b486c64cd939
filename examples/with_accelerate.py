"""Fine-tune a classifier in a loop of your own, with Accelerate.

    accelerate launch examples/with_accelerate.py [model]

`dynamo_backend` takes only the names on Accelerate's own list. So leave it unset, and compile the
model in place before `prepare`. Mixed precision and several processes then work as usual.
"""

import sys

import accelerate
import torch
import transformers

REVIEWS = [
    ("A fine crossing.", 1),
    ("We waited two hours in the rain, and nobody told us why.", 0),
    ("The crew were kind, and the coffee was hot.", 1),
    ("Late again.", 0),
    ("I would take this boat just for the view of the cliffs at dawn.", 1),
    ("The seats were wet and dirty.", 0),
]


def main(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> list[float]:
    accelerator = accelerate.Accelerator()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name,
        problem_type="single_label_classification",  # or the second call would compile again
    ).train()
    model.compile(backend="triweld")  # a second length compiles again, for all lengths

    batches = torch.utils.data.DataLoader(
        [{**tokenizer(text), "label": label} for text, label in REVIEWS],
        batch_size=2,
        collate_fn=transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=32),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    losses = []
    for epoch in range(2):
        for batch in batches:
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            accelerator.print(f"epoch {epoch}: loss {losses[-1]:.4f}")
    accelerator.end_training()
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
