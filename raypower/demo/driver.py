"""The demo's Ray driver. It trains, and prints the job's state as lines of JSON."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import ray

import raypower
from raypower.demo.training import build_trainer

_POLL_S = 0.5


def main(workers: int, steps: int, settings: str, log_folder: str) -> None:
    states = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    ray.init(address=os.environ["RAY_ADDRESS"])
    trainer = build_trainer(workers=workers, steps=steps, log_folder=log_folder)
    raypower.attach(trainer, **json.loads(settings))
    with ThreadPoolExecutor() as pool:
        fit = pool.submit(trainer.fit)
        running = True
        while running:
            running = bool(wait([fit], timeout=_POLL_S).not_done)
            for job in raypower.state()["jobs"]:
                print(json.dumps(job), file=states, flush=True)
        fit.result()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
