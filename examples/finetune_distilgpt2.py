"""Fine-tune DistilGPT2 on the language reference that ships with Python, with compressed gradients.

    pip install transformers accelerate
    torchrun --nproc-per-node 2 examples/finetune_distilgpt2.py
    torchrun --nproc-per-node 2 examples/finetune_distilgpt2.py --plain

The first run downloads the model, 350 MB.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from thinwire.integrations.transformers import register

MODEL = "distilbert/distilgpt2"
CONTEXT = 64


def datasets():
    """Windows of tokens to train on, and others from paragraphs that training never sees."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    paragraphs = list(dict.fromkeys(texts))  # topics repeat each other
    held_out = paragraphs[::20]
    del paragraphs[::20]
    for part in (paragraphs, held_out):
        tokens = torch.tensor(tokenizer("\n".join(part), verbose=False)["input_ids"])
        yield [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, CONTEXT, CONTEXT)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plain", action="store_true", help="leave thinwire out")
    parser.add_argument("--codec", help="such as rotated:bits=2")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    examples, held_out = datasets()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=not torch.cuda.is_available(),
            max_steps=options.steps,
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            eval_on_start=True,
            eval_strategy="steps",
            eval_steps=options.steps,
            save_strategy="no",
        )
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        trainer = Trainer(model, arguments, train_dataset=examples, eval_dataset=held_out)
        callback = None if options.plain else register(trainer, options.codec)
        trainer.train()

    if trainer.is_world_process_zero():
        before, after = (
            log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log
        )
        print(f"Held-out loss: {before:.4f} before, {after:.4f} after {options.steps} steps")
        if callback:
            stats = callback.hook.stats()
            sent, plain = stats["bytes_sent"] / 1e6, stats["bytes_plain"] / 1e6
            print(f"This rank sent {sent:,.0f} MB; plain DDP sends {plain:,.0f} MB")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
