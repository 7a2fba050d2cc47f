"""What a user of transformers would run in place of `gpt1 finetune` and `gpt1 predict`."""

import csv
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers


def finetune(folder: str, rows: list[dict[str, str]], precision: str) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    examples = [
        {**tokenizer(row["text"], truncation=True), "label": model.config.label2id[row["label"]]}
        for row in rows
    ]
    with tempfile.TemporaryDirectory() as out:
        arguments = transformers.TrainingArguments(
            out,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            learning_rate=6.25e-5,
            train_sampling_strategy="group_by_length",
            bf16=precision == "bfloat16",
            use_cpu=True,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, None, examples, processing_class=tokenizer)  # type: ignore[arg-type]
        trainer.train()
        trainer.save_model()


def predict(folder: str, rows: list[dict[str, str]], precision: str) -> None:
    pipeline = transformers.pipeline("text-classification", folder, dtype=precision)
    texts = sorted((row["text"] for row in rows), key=len)
    for result in pipeline(texts, batch_size=32, truncation=True):
        print(json.dumps(result))


if __name__ == "__main__":
    command, folder, table, precision = sys.argv[1:]
    with Path(table).open(encoding="utf-8", newline="") as file:
        {"finetune": finetune, "predict": predict}[command](
            folder, list(csv.DictReader(file)), precision
        )
