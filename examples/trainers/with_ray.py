"""Ray Train. Lose a worker and recover, lose one again, and then resume on one worker:

python with_ray.py runs/ray --workers 2 --retries 1 --crash-after 5
python with_ray.py runs/ray --workers 1

At start-up, Ray itself asks cloud metadata addresses. `tests/offline.py` shows how to stop that.
"""

import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import tiny
import torch

import feedline as fl
from feedline.integrations.torch import gather_state


def train(config):
    options, context = config["options"], ray.train.get_context()
    model = tiny.Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batch_size = tiny.GLOBAL_BATCH // context.get_world_size()
    loader = fl.Loader(tiny.text(), batch_size, last="drop", format="torch")
    record = tiny.Record(options, loader.rank, loader.world_size)

    step = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]

    parallel = ray.train.torch.prepare_model(model)
    while loader.epoch < options.epochs:
        for batch in loader:
            loss = parallel(batch)
            record(step, batch, loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % tiny.SAVE_EVERY == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(state | {"loader": gather_state(loader), "step": step}, loader.rank)


def save(state, rank):
    """Every rank must report, and one brings the checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, Path(folder, "state.pt"))
        checkpoint = ray.train.Checkpoint.from_directory(folder) if rank == 0 else None
        ray.train.report({"step": state["step"]}, checkpoint)
    ray.train.get_all_reported_checkpoints()  # Waits until it counts, should a crash come at once.


def main(options):
    options.folder = options.folder.resolve()
    ray.cloudpickle.register_pickle_by_value(tiny)  # Other nodes need not have the file.
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"options": options},
        scaling_config=ray.train.ScalingConfig(num_workers=options.workers),
        # A run of the same name and path resumes from its last checkpoint.
        run_config=ray.train.RunConfig(
            name="run",
            storage_path=str(options.folder),
            failure_config=ray.train.FailureConfig(max_failures=options.retries),
        ),
    ).fit()


if __name__ == "__main__":
    parser = tiny.parser(__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--retries", type=int, default=0)
    main(parser.parse_args())
