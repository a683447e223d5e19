"""A small causal language model under Hugging Face's `Trainer`, with or without DeepSpeed.

Its batches are of uneven length, and it evaluates and saves checkpoints as it goes.
It needs `transformers` and `accelerate`, and with `--deepspeed` also `deepspeed`.

ray job submit --working-dir . -- python jobs/train_hugging_face.py --config configs/observe.yaml
"""

import os
import tempfile
from typing import Any

import click
import ray.train.torch
import torch
from common import Job, job_options
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 256
SHORTEST_ROW = 8
LONGEST_ROW = 64
EVALUATE_EVERY = 50
SAVE_EVERY = 100
# The label that the loss leaves out.
IGNORED = -100

Row = dict[str, torch.Tensor]


def random_rows(count: int) -> list[Row]:
    lengths = torch.randint(SHORTEST_ROW, LONGEST_ROW + 1, (count,)).tolist()
    return [{"input_ids": torch.randint(VOCABULARY, (length,))} for length in lengths]


def pad(rows: list[Row]) -> Row:
    """A batch is as long as its longest row."""
    labels = pad_sequence([row["input_ids"] for row in rows], True, IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def deepspeed_settings(stage: int) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        # DeepSpeed's own buckets take gigabytes, which this model has no use for.
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 100_000,
            "allgather_bucket_size": 100_000,
        },
    }


def start_deepspeed_on_cpu() -> None:
    """By itself, Accelerate takes each CPU worker under DeepSpeed for a job of its own."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    from accelerate import PartialState

    PartialState(backend="gloo")


def train_loop(settings: dict[str, Any]) -> float:
    on_cpu = ray.train.torch.get_device().type == "cpu"
    stage = settings["deepspeed"]
    deepspeed_on_cpu = on_cpu and stage is not None
    if deepspeed_on_cpu:
        start_deepspeed_on_cpu()
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            max_steps=settings["steps"],
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=EVALUATE_EVERY,
            save_steps=SAVE_EVERY,
            save_total_limit=1,
            deepspeed=deepspeed_settings(stage) if stage else None,
            use_cpu=on_cpu and not deepspeed_on_cpu,
            accelerator_config={"use_configured_state": deepspeed_on_cpu},
            report_to="none",
            disable_tqdm=True,
        )
        torch.manual_seed(0)
        shape = LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
        )
        trainer = Trainer(
            LlamaForCausalLM(shape),
            arguments,
            data_collator=pad,
            train_dataset=random_rows(1024),
            eval_dataset=random_rows(64),
        )
        return trainer.train().training_loss


@job_options
@click.option("--deepspeed", type=click.IntRange(1, 3), help="Use DeepSpeed, at this ZeRO stage.")
def main(deepspeed: int | None, **options: Any) -> None:
    """Train with Hugging Face's Trainer under raypower, on random tokens."""
    job = Job(**options)
    job.fit(job.trainer(train_loop, deepspeed=deepspeed))


if __name__ == "__main__":
    main()
