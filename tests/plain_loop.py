"""The oracle: the loop that anyone would write. Of reprotrain it takes the seeds and the order."""

import copy

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, default_collate

from reprotrain import order
from reprotrain.determinism.keys import key_generators

GPU = torch.device("cuda", 0)


def plain_loop(program, epochs, clip_norm=None, ema_decay=None):
    """Yield, for each epoch, its validation loss and the program and model that were scored."""
    train, valid = keyed("data/train", 0, program.train_data), program.valid_data()
    model = keyed("model", 0, program.build_model).to(program.device)
    optimizer = program.build_optimizer(model)
    getattr(optimizer, "train", tuple)()
    average = ema_decay and AveragedModel(model, None, None, get_ema_multi_avg_fn(ema_decay), True)
    average and average.update_parameters(model)
    for program.epoch in range(1, epochs + 1):
        keyed("on_epoch_start", program.epoch, program.on_epoch_start, model)
        losses = []
        for indices in keyed("batches", program.epoch, program.order_of, train):
            batch = keyed("load", program.step, program.load, train, indices)
            model.zero_grad(), optimizer.zero_grad()
            loss = keyed("compute", program.step, program.loss, model, batch)
            loss.backward()
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(program.parameters(model), clip_norm)
            keyed("update", program.step, program.update, model, optimizer)
            average and average.update_parameters(model)
            program.step += 1
            losses.append((loss.item(), len(indices)))
            keyed("on_step_end", program.step, program.on_step_end, model, mean(losses[-1:]))
        yield validated(*copy.deepcopy((program, model, optimizer)), average, valid)
        keyed("on_epoch_end", program.epoch, program.on_epoch_end, model, mean(losses))


def validated(program, model, optimizer, average, data):
    """Score copies, so that nothing of it reaches training."""
    getattr(optimizer, "eval", tuple)()
    for name, tensor in model.state_dict(keep_vars=True).items() if average else ():
        if tensor.requires_grad or "running_" in name:
            tensor.data.copy_(average.module.state_dict()[name])
    shipped, losses = copy.deepcopy(model), []
    model.eval()
    for number, indices in enumerate(torch.arange(len(data)).split(3)):
        batch = keyed("eval", number, program.load, data, indices.tolist())
        losses.append((program.loss(model, batch).item(), len(indices)))
    return keyed("eval/score", 0, program.score, losses)["loss"], shipped


def keyed(purpose, counter, function, *arguments):
    key_generators(0, purpose, counter, GPU if torch.cuda.is_initialized() else None)
    return function(*arguments)


def mean(losses):
    total = 0.0
    for loss, count in losses:
        total += loss * count
    return {"loss": total / sum(count for _, count in losses)}


class Plain:
    """What a program has of a `Trainer`, by hand."""

    step = epoch = 0

    def __init__(self, device="cpu", **settings):
        """Take no notice of a trainer's other settings."""
        self.device = torch.device(device)

    def register(self, name, value, merge=None):
        return value

    def build_optimizer(self, model):
        return torch.optim.AdamW(self.parameters(model), 0.02)

    def valid_data(self):
        return keyed("data/valid", 0, self.eval_data, "valid")

    def batches(self, data, epoch):
        if isinstance(data, DataLoader):
            return data.batch_sampler
        return order.shuffled(len(data), 12, 0, epoch)

    def order_of(self, data):
        return [[int(index) for index in batch] for batch in self.batches(data, self.epoch)]

    def load(self, data, indices):
        data = data.dataset if isinstance(data, DataLoader) else data
        return [each.to(self.device) for each in self.collate([data[index] for index in indices])]

    def collate(self, examples):
        return default_collate(examples)

    def score(self, losses):
        return mean(losses)
