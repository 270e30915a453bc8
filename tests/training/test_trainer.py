import pytest
import torch

from osrbench.methods import Stream
from osrbench.methods.gradient_strategy import GradientStrategy
from osrbench.methods.supervised import Supervised
from osrbench.training.runtime_config import RuntimeConfig
from osrbench.training.trainer import Trainer
from tests.helpers.training import TRAINED_METHOD_NAMES, make_plan, make_trainer


def test_step_is_nesterov_sgd_without_decay_on_vectors_followed_by_ema():
    trainer = make_trainer(weight_decay=0.1, ema_decay=0.75)
    initial_parameters = [parameter.detach().clone() for parameter in trainer.method.parameters()]
    reference = make_trainer()
    reference.optimizer.step = lambda: None  # The optimizer may write to .grad.
    reference.train_step(0)
    trainer.train_step(0)
    parameter_lists = (model.parameters() for model in (reference.method, trainer.method, trainer.get_ema_model()))
    for initial, unchanged, updated, averaged in zip(initial_parameters, *parameter_lists, strict=True):
        gradient = unchanged.grad + (0.1 * initial if initial.ndim > 1 else 0)
        torch.testing.assert_close(updated, initial - 0.03 * 1.9 * gradient)
        torch.testing.assert_close(averaged, 0.75 * initial + 0.25 * updated)
    assert all(map(torch.equal, trainer.get_ema_model().buffers(), trainer.method.buffers()))


def create_trainer_for(method, recipe):
    return Trainer(method, GradientStrategy(None, method), recipe, make_trainer().datasets, 0, RuntimeConfig())


def test_short_run_raises_batch_norm_momentum(digits_split):
    plan = make_plan("supervised", "cifar10", "paper", steps=200)
    method = create_trainer_for(plan.build_method(digits_split, 0), plan.recipe).method
    assert {module.momentum for module in method.modules() if hasattr(module, "momentum")} == {0.1}


class ReselectingMethod(Supervised):
    """Keeps state for each sample, and restricts its second stream from epoch 2 by the EMA network's confidence."""

    def __init__(self, context):
        super().__init__(None, context)
        self.register_buffer("visit_counts", torch.zeros(context.subset_sizes["unlabelled"]))
        self.started_epochs = []

    def streams(self):
        return {**super().streams(), "selected": Stream("unlabelled", ("weak",), 5)}

    def start_epoch(self, epoch, predict_subset):
        self.started_epochs.append(epoch)
        confidences = predict_subset("unlabelled", "weak")["logits"].amax(1)
        if epoch != 2:
            return {"selected": torch.empty(0)}
        self.selected_indices = confidences.topk(5).indices
        self.visit_counts.zero_()
        return {"selected": self.selected_indices}

    def losses(self, batch):
        self.visit_counts[batch.streams["selected"].indices] += 1
        return super().losses(batch)


def test_method_can_reselect_samples_at_epoch_start():
    reference = make_trainer(steps=12, epochs=4)
    method = ReselectingMethod(reference.method.context)
    create_trainer_for(method, reference.recipe).fit()
    visit_counts = method.state_dict()["visit_counts"]
    assert method.started_epochs == [0, 1, 2, 3]
    assert (visit_counts[method.selected_indices].tolist(), visit_counts.sum()) == ([6] * 5, 30)


@pytest.mark.parametrize(
    ("method", "settings"),
    [*((name, {}) for name in TRAINED_METHOD_NAMES), *(("ggr", {"mode": mode}) for mode in ("csr", "pcgrad", "drop"))],
)
def test_step_reads_no_value_from_device(method, settings):
    # Tensors on the meta device have no values, and cannot be mixed with the CPU's.
    trainer = make_trainer(method, device="meta", **settings)
    for step in (0, trainer.recipe.total_steps - 1):
        assert all(loss.is_meta for loss in trainer.train_step(step))
    assert trainer.predict(trainer.datasets["labelled"])["features"].is_meta
