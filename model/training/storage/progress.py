"""How far a run has come, as each checkpoint stores it."""

from pydantic import BaseModel

from .records import FORMAT


class Mean(BaseModel):
    total: float = 0
    count: int = 0

    def add(self, total: float, count: int) -> None:
        self.total, self.count = self.total + total, self.count + count

    @property
    def value(self) -> float:
        return self.total / self.count


class Evaluation(BaseModel):
    step: int
    eval_loss: float
    training_loss: float | None  # the mean since the previous evaluation


class Progress(BaseModel):
    """The loop's state. With the optimiser's state, it is all that resuming a run needs."""

    format: int = FORMAT
    step: int = 0
    loss_scale: float = 65536
    scaled_at: int = 0  # the step at which `loss_scale` last changed
    since_log: Mean = Mean()
    since_evaluation: Mean = Mean()
    evaluations: list[Evaluation] = []
    first_losses: list[float] = []  # of the held-out text before training, summed by parts
    sampled_at: int = -1
    warned: bool = False  # whether a rising held-out loss has been reported
