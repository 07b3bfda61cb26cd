"""Sleep for a model that was not built in a pool."""

import gc
import pickle

import pytest

import cuvmm
from driver import MIB, stat
from pytorch import capture, copied, empty, installed, on_any_driver, torch, values


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(copied(64 * MIB, 1), requires_grad=False)
        self.tied, self.view = self.weight, self.weight[MIB:]
        self.register_buffer("table", copied(MIB, 2), persistent=False)
        self.register_buffer("on_the_host", torch.ones(1))

    def forward(self):
        return self.weight.clone()


class Optimizer(torch.optim.Optimizer):
    """It makes its state at its first step, with no kernel."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.start = model.weight[: 32 * MIB]

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if not self.state[parameter]:
                self.state[parameter].update(moment=self.start.clone(), count=1)


@on_any_driver
def test_a_model_and_its_optimizer_sleep_and_wake_at_the_same_addresses():
    model = Model()
    optimizer = Optimizer(model)
    sleeper = cuvmm.torch.Sleeper(model, optimizer)
    optimizer.step()
    moment = optimizer.state[model.weight]["moment"]
    tensors = model.weight, model.view, model.table, moment
    addresses = [it.data_ptr() for it in tensors]
    assert addresses[1] == addresses[0] + MIB

    graph, result = capture(model)
    for _ in range(2):
        sleeper.sleep()
        assert sleeper.is_asleep
        assert stat("reserved_bytes") <= result.nbytes + 2 * MIB
        for use in model, optimizer.step, lambda: model.load_state_dict({}):
            with pytest.raises(cuvmm.AsleepError):
                use()
        sleeper.wake()
    graph.replay()
    assert [it.data_ptr() for it in tensors] == addresses
    assert list(map(values, [*tensors, result, model()])) == [{1}, {1}, {2}, {1}, {1}, {1}]
    assert sleeper.release_host_memory() >= 97 * MIB


@on_any_driver
def test_discarding_spares_the_buffers():
    sleeper = cuvmm.torch.Sleeper(model := Model())
    sleeper.sleep("discard")
    sleeper.wake()
    model.load_state_dict({"weight": torch.full([64 * MIB], 5, dtype=torch.uint8)}, strict=False)
    assert (values(model.table), values(model.view)) == ({2}, {5})
    assert sleeper.release_host_memory() < 64 * MIB


@on_any_driver
def test_running_out_on_waking_is_pytorchs_error_too_and_loses_nothing():
    cuvmm.set_limit(140 * MIB)
    sleeper = cuvmm.torch.Sleeper(model := Model())
    sleeper.sleep()
    rival = empty(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\.") as caught:
        sleeper.wake()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), cuvmm.OutOfMemoryError)
    del rival
    sleeper.wake()
    assert (values(model()), values(model.table)) == ({1}, {2})


@on_any_driver
def test_what_comes_later_sleeps_too_unless_a_graph_may_use_it():
    model = Model()
    optimizer = Optimizer(model)
    sleeper = cuvmm.torch.Sleeper(model, optimizer)
    model.register_buffer("late", copied(16 * MIB, 4))
    sleeper.sleep()
    assert stat("reserved_bytes") == 0
    sleeper.wake()

    _graph = capture(lambda: empty(1).zero_())
    saved = optimizer.state_dict()
    saved["state"] = {0: {"moment": torch.full([32 * MIB], 6, dtype=torch.uint8)}}
    optimizer.load_state_dict(saved)
    model.register_buffer("later", copied(16 * MIB, 5))
    with pytest.warns(UserWarning, match="later"):
        sleeper.sleep()
    assert 16 * MIB <= stat("allocated_bytes") < 17 * MIB
    sleeper.wake()
    assert values(optimizer.state[model.weight]["moment"]) == {6}


@on_any_driver
def test_state_that_was_made_in_a_capture_stays_where_its_graph_has_it():
    model = Model()
    optimizer = Optimizer(model)
    _sleeper = cuvmm.torch.Sleeper(model, optimizer)
    _graph = capture(optimizer.step)
    address = optimizer.state[model.weight]["moment"].data_ptr()
    optimizer.step()
    assert optimizer.state[model.weight]["moment"].data_ptr() == address


@on_any_driver
def test_a_model_outlasts_its_sleeper_and_its_memory_then_comes_back():
    cuvmm.torch.Sleeper(model := Model())
    gc.collect()
    assert values(model()) == {1}
    cuvmm.torch.Sleeper(model)
    assert values(model()) == {1}
    del model
    gc.collect()
    torch.cuda.empty_cache()
    assert stat("reserved_bytes") == 0


@on_any_driver
def test_what_cannot_be_moved_is_refused_and_nothing_moves():
    model = Model()
    address = model.weight.data_ptr()
    for owners in [], [model.weight]:
        with pytest.raises(TypeError, match="modules and optimizers"):
            cuvmm.torch.Sleeper(*owners)
    model.lent = torch.nn.Parameter(torch.from_dlpack(empty(8)), requires_grad=False)
    with pytest.raises(cuvmm.InvalidArgumentError, match="lent can't be moved"):
        cuvmm.torch.Sleeper(model)
    model.lent = torch.nn.Parameter(empty(8), requires_grad=False)
    model.lent.untyped_storage()._share_cuda_()
    with pytest.raises(cuvmm.InvalidArgumentError, match="shared with another process"):
        cuvmm.torch.Sleeper(model)
    del model.lent
    graph = capture(model)
    with pytest.raises(cuvmm.CaptureConflictError, match="before any graph"):
        cuvmm.torch.Sleeper(model)
    assert model.weight.data_ptr() == address

    del graph
    sleeper = cuvmm.torch.Sleeper(model)
    with pytest.raises(cuvmm.InvalidArgumentError, match="another Sleeper"):
        cuvmm.torch.Sleeper(model)
    with pytest.raises(cuvmm.InvalidArgumentError, match="'save' or 'discard'"):
        sleeper.sleep("keep")


@installed
def test_training_is_the_same_with_a_sleep_after_each_step():
    def train(sleeps):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        sleeper = cuvmm.torch.Sleeper(model, optimizer) if sleeps else None
        for _ in range(4):
            model(torch.randn(32, 512, device="cuda")).cos().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if sleeper:
                sleeper.sleep()
                sleeper.wake()
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
