"""A small Llama under Hugging Face's `Trainer`. It needs `transformers` and `accelerate`.

ray job submit --working-dir . -- python jobs/train_hugging_face.py --config configs/observe.yaml
"""

import tempfile
from pathlib import Path

import torch
from common import fit, job_options, trainer_for


def train_loop(settings: dict[str, int]) -> float:
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    shape = LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (1024, 16))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            max_steps=settings["steps"],
            gradient_accumulation_steps=2,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        return Trainer(LlamaForCausalLM(shape), arguments, train_dataset=rows).train().training_loss


@job_options
def main(config: Path, workers: int, steps: int) -> None:
    """Train with Hugging Face's Trainer under raypower, on random tokens."""
    fit(trainer_for(train_loop, workers, steps=steps), config)


if __name__ == "__main__":
    main()
