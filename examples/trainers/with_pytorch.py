"""Plain PyTorch, with torch.distributed.checkpoint. Crash on two processes, and resume on three:

torchrun --standalone --nproc-per-node 2 with_pytorch.py runs/pytorch --crash-after 6
torchrun --standalone --nproc-per-node 3 with_pytorch.py runs/pytorch
"""

import tiny
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import feedline as fl


def main(options):
    model = torch.nn.parallel.DistributedDataParallel(tiny.Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batch_size = tiny.GLOBAL_BATCH // dist.get_world_size()
    loader = fl.Loader(tiny.text(), batch_size, last="drop", format="torch")
    record = tiny.Record(options, loader.rank, loader.world_size)

    def checkpoint(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader, "step": step}

    step = 0
    if finished := sorted(options.folder.glob("step-*/.metadata")):
        dcp.load(saved := checkpoint(step), checkpoint_id=finished[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        step = saved["step"]

    while loader.epoch < options.epochs:
        for batch in loader:
            loss = model(batch)
            record(step, batch, loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % tiny.SAVE_EVERY == 0:
                dcp.save(checkpoint(step), checkpoint_id=options.folder / f"step-{step:08}")


if __name__ == "__main__":
    options = tiny.parser(__doc__).parse_args()
    dist.init_process_group("gloo")
    main(options)
    # The model is gone by now. If it outlives the group, freeing it can deadlock with gloo.
    dist.destroy_process_group()
