"""Fine-tune a language model with the Hugging Face Trainer, on batches of varying lengths.

    python examples/with_trainer.py [model] [folder for checkpoints]

`torch_compile_backend` takes only the names on Accelerate's own list. So leave it and
`torch_compile` unset, and compile the model in place, which also keeps the names of its weights.
"""

import sys

import transformers

TEXTS = [
    "The ferry leaves at seven.",
    "The baker has opened by then, and the quay smells of bread.",
    "Fog hides the island until noon.",
    "In winter there is only one crossing a day, and none when the wind is in the north.",
    "Bicycles go free.",
    "The last boat waits for the evening train.",
]


def main(
    name: str = "distilbert/distilgpt2", folder: str = "build/trainer"
) -> transformers.Trainer:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    # One graph for all lengths. With gradient checkpointing leave `dynamic` out, or Dynamo fails.
    model.compile(backend="triweld", dynamic=True)

    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            folder, num_train_epochs=2, per_device_train_batch_size=2, logging_steps=1
        ),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(text) for text in TEXTS],
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
