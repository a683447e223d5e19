"""A small network under Lightning. It needs `lightning`.

ray job submit --working-dir . -- python jobs/train_lightning.py --config configs/observe.yaml
"""

from typing import Any

import torch
from common import Job, job_options
from torch import nn


def train_loop(settings: dict[str, int]) -> float:
    import lightning
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer

    class Autoencoder(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = nn.Sequential(nn.Linear(32, 8), nn.GELU(), nn.Linear(8, 32))

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            self.loss = nn.functional.mse_loss(self.network(batch), batch)
            return self.loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_steps=settings["steps"],
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model, rows = Autoencoder(), torch.randn(4096, 32)
    prepare_trainer(trainer).fit(model, torch.utils.data.DataLoader(rows, batch_size=16))
    return model.loss.item()


@job_options
def main(**options: Any) -> None:
    """Train with Lightning under raypower, on random rows."""
    job = Job(**options)
    job.fit(job.trainer(train_loop))


if __name__ == "__main__":
    main()
