"""What a user of transformers would run to train on E2E's pairs, and to answer its prompts."""

import csv
import sys
from pathlib import Path
from typing import Any

import transformers

# The end is GPT-2's own. With a new token for it, one epoch does not teach the model to stop.
START, DELIMITER, END = "<|start|>", "<|delimiter|>", "<|endoftext|>"
ROWS_AT_ONCE = 64


def finetune(name: str, rows: list[dict[str, str]], out: str, precision: str) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens([START, DELIMITER], special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token = END
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    model.resize_token_embeddings(len(tokenizer))
    examples = []
    for row in rows:
        prompt, response = tokenizer([_framed(row), row["ref"].strip() + END]).input_ids
        examples.append({"input_ids": prompt + response, "labels": [-100] * len(prompt) + response})
    arguments = transformers.TrainingArguments(
        out,
        num_train_epochs=1,
        per_device_train_batch_size=32,
        learning_rate=6.25e-5,
        weight_decay=0.01,
        train_sampling_strategy="group_by_length",
        bf16=precision == "bfloat16",
        use_cpu=True,
        save_strategy="no",
    )
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(model, arguments, pad, examples, processing_class=tokenizer)  # type: ignore[arg-type]
    trainer.train()
    trainer.save_model()


def predict(name: str, rows: list[dict[str, str]], out: str, most_tokens: str) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompts = sorted(map(_framed, rows), key=len)
    answers: dict[str, str] = {}
    end = dict.fromkeys(["eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    for first in range(0, len(prompts), ROWS_AT_ONCE):
        group = prompts[first : first + ROWS_AT_ONCE]
        batch = tokenizer(group, padding=True, return_tensors="pt")
        made = model.generate(**batch, **end, max_new_tokens=int(most_tokens), use_cache=True)
        texts = tokenizer.batch_decode(
            made[:, batch.input_ids.shape[1] :], skip_special_tokens=True
        )
        answers.update(zip(group, texts))
    with Path(out).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["prediction"], *([answers[_framed(row)]] for row in rows)])


def _framed(row: dict[str, str]) -> str:
    return f"{START}{row['mr']}{DELIMITER}"


if __name__ == "__main__":
    command, name, table, out, option = sys.argv[1:]
    with Path(table).open(encoding="utf-8", newline="") as file:
        {"finetune": finetune, "predict": predict}[command](
            name, list(csv.DictReader(file)), out, option
        )
