"""The Muon optimizer (K. Jordan et al., 2024) and its learning-rate schedule. Importing this module imports Keras.

Muon equalizes the singular values of each layer's update, so that rare gradient directions are learned as fast as
common ones. Keras's own Muon falls back to Adam for convolutions, which are most of these models.
"""

from typing import Any

from signs_and_steering.backend import keras

ops = keras.ops
MOMENTUM = 0.9
UPDATE_RMS = 0.2  # Close to that of Adam's updates, so that the same learning rates apply.


class WarmupLinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rise linearly over the first 5% of the steps, then decay linearly to zero."""

    def __init__(self, peak_rate: float, total_steps: int) -> None:
        self.peak_rate, self.total_steps = peak_rate, total_steps

    def __call__(self, step: Any) -> Any:
        progress = (ops.cast(step, "float32") + 0.5) / self.total_steps
        return self.peak_rate * ops.minimum(progress / 0.05, (1 - progress) / 0.95)


class Muon(keras.optimizers.Optimizer):
    def build(self, variables: list) -> None:
        super().build(variables)
        self.momenta = [self.add_variable_from_reference(variable, "momentum") for variable in variables]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        # Keras's own optimizers look up their slot variables with this method, and there is no public equivalent.
        momentum = self.momenta[self._get_variable_index(variable)]
        velocity = MOMENTUM * momentum + gradient
        self.assign(momentum, velocity)
        update = ops.reshape(gradient + MOMENTUM * velocity, (-1, variable.shape[-1]))  # Nesterov momentum.
        if min(update.shape) > 1:
            update = _orthogonalize_matrix(update)
        update *= UPDATE_RMS * ops.rsqrt(ops.mean(ops.square(update)) + 1e-20)
        self.assign_sub(variable, learning_rate * ops.reshape(update, variable.shape))


def _orthogonalize_matrix(matrix: Any) -> Any:
    """Move every singular value of `matrix` toward 1, by Newton-Schulz iteration."""
    if matrix.shape[0] < matrix.shape[1]:
        return ops.transpose(_orthogonalize_matrix(ops.transpose(matrix)))
    matrix *= ops.rsqrt(ops.sum(ops.square(matrix)) + 1e-20)
    # Iterating on the small Gram matrix needs only two multiplications by the tall one.
    gram = ops.transpose(matrix) @ matrix
    product = identity = ops.eye(matrix.shape[1])
    for _ in range(4):
        step = 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram
        product, gram = product @ step, step @ gram @ step
    return matrix @ product
