"""A trainer's side: changed models, and what it has workers do."""

import time

import torch


def trained(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        weight.data *= 1 + 0.3 * noise
    return model


def load(llm, pairs):
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    for pair in pairs:
        model.load_weights([pair])


class OddError(Exception):
    def __init__(self, first, second):  # so it pickles, but does not unpickle
        super().__init__(f"{first} {second}")


class Extension:
    def describe(self, greeting="hello"):
        return greeting, self.rank, self.device.type, self.model_config.dtype

    def update_weight(self, name, weight):
        self.model_runner.model.load_weights(weights=[(name, weight)])

    def fail_on(self, rank, odd=False):
        if rank == self.rank:
            raise OddError("an odd", "error") if odd else KeyError("only here")

    def unpicklable(self):
        return (each for each in ())

    def load_slowly(self, seconds, weights):
        time.sleep(seconds)
        self.model_runner.model.load_weights(weights)


EXTENSION = f"{__name__}.Extension"


def rank_plus(worker, number):
    return worker.rank + number
