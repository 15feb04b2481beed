"""What the code assumes of torch and Hydra. If one of these fails on a new release, a workaround can go."""

import inspect
import types
import weakref

import pytest
import torch
from helpers import HYDRA_WRAPS_ERRORS, box, build
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import nn, optim
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.utils import prune
from torch.utils._pytree import tree_map_only

from paramgroups import _torch as private
from paramgroups._engines import distributed_checkpoints


def after_a_step(cls, fused, tensor, grad):
    parameter = nn.Parameter(tensor.clone())
    parameter.grad = grad
    cls([parameter], lr=0.1, fused=fused).step()
    return parameter


def test_fused_kernels_pair_elements_by_their_place_in_memory():
    tensor, grad = torch.randn(6, 5), torch.randn(5, 6).t()
    assert not torch.allclose(*(after_a_step(optim.AdamW, fused, tensor, grad) for fused in (True, False)))


def test_fused_sgd_is_wrong_in_bfloat16_on_the_cpu_before_torch_2_14():
    ones = torch.ones(64, dtype=torch.bfloat16)
    right = torch.equal(*(after_a_step(optim.SGD, fused, ones, ones) for fused in (True, False)))
    assert right == (torch.__version__ >= "2.14")


def test_fused_sgd_fails_on_a_late_first_gradient():
    model = box(a=(1,), b=(1,))
    optimizer = optim.SGD(model.parameters(), momentum=0.9, fused=True)
    with pytest.raises((RuntimeError, TypeError)):
        for parameter in model.parameters():
            parameter.grad = torch.ones(1)
            optimizer.step()


def test_torch_does_not_check_a_groups_dict():
    assert optim.Adam([{"params": box(a=(1,)).parameters(), "lr": -1, "epss": 1}]).param_groups[0]["lr"] == -1


def test_torch_loads_by_position_and_casts_state():
    first, second = (optim.Adam(box(**dict.fromkeys(names, (1,))).named_parameters()) for names in ("xy", "yx"))
    first.state[first.param_groups[0]["params"][0]] = {"step": torch.tensor(1.0), "code": torch.ones(1).byte()}
    second.load_state_dict(first.state_dict())
    assert second.state[second.param_groups[0]["params"][0]]["code"].dtype == torch.float32


def test_hydra_builds_a_nested_target_unless_told_not_to():
    with pytest.raises(InstantiationException if HYDRA_WRAPS_ERRORS else TypeError, match="params"):
        instantiate({"_target_": "paramgroups.OptimizerFactory", "lr": 1, "optimizer": {"_target_": "torch.optim.SGD"}})


def test_fused_kernels_do_not_tell_autograd():
    parameter = after_a_step(optim.AdamW, True, torch.ones(2), torch.ones(2))
    assert (
        private.write_count(parameter) == 0 < private.write_count(after_a_step(optim.AdamW, False, *torch.ones(2, 2)))
    )


@pytest.mark.parametrize(
    "other",
    [
        torch.zeros(3, 2).t(),
        torch.zeros(3, 3),
        torch.zeros(6),
        torch.zeros(2, 3, dtype=torch.float64),
        torch.zeros(2, 3, device="meta"),
        torch.zeros(2, 3).to_sparse(),
        nn.Parameter(torch.zeros(2, 3), requires_grad=False),
        None,
        1.0,
    ],
    ids=range(9),
)
def test_the_layout_test_sees_every_difference_and_keeps_nothing_alive(other):
    reference = weakref.ref(tensor := torch.ones(2, 3))
    is_unchanged = private.layout_test([torch.ones(1), tensor])
    del tensor
    assert reference() is None
    assert is_unchanged(torch.zeros(1), torch.zeros(2, 3)) and not is_unchanged(torch.zeros(1), other)


def test_the_layout_test_fails_on_one_object_twice():
    assert not private.layout_test(list(torch.ones(2, 1)))(*[torch.ones(1)] * 2)


def test_the_hooks_of_an_optimizer():
    optimizer, calls = optim.SGD(box(a=(1,)).parameters()), []
    assert {name for name in vars(optimizer) if name.endswith("_hooks")} == set(private.HOOKS.values())
    optimizer.register_step_post_hook(hook := lambda *_: calls.append(1))
    private.unhooked_step(optim.SGD)(optimizer)
    with private.without_hooks(optimizer):
        optimizer.step()
    assert not calls and private.hooks(optimizer, "step_post") == [hook]
    optimizer.step()
    assert calls == [1]


def test_the_marks_that_schedulers_and_constructors_leave():
    optimizer = optim.AdamW(box(a=(1,)).parameters(), fused=True)
    assert not private.has_torch_scheduler(optimizer) and optimizer._step_supports_amp_scaling
    optim.lr_scheduler.StepLR(optimizer, 1)
    private.set_handles_scaling(optimizer, False)
    private.check_graph_capture(optimizer)
    assert private.has_torch_scheduler(optimizer) and not optimizer._step_supports_amp_scaling


def test_lbfgs_keeps_its_own_list():
    optimizer = optim.LBFGS(box(a=(1,)).parameters())
    optimizer.param_groups[0]["params"] = list(box(b=(3,)).parameters())
    assert optimizer._numel() == 1
    private.point_lbfgs_at_its_group(optimizer)
    assert optimizer._numel() == 3


def test_the_insides_of_a_module():
    module = box(child=nn.Linear(2, 2), weight=(2,))
    prune.identity(module, "weight")
    assert list(private.own_parameters(module)) == list(vars(module)[private.PARAMETERS]) == ["weight_orig"]
    assert list(private.own_children(module)) == list(vars(module)[private.CHILDREN]) == ["child"]
    assert list(map(private.pruned_name, private.pre_hooks(module))) == ["weight"] and vars(module)[private.PRE_HOOKS]
    assert list(private.own_children(torch.compile(module))) == [private.WRAPPED["OptimizedModule"]]


def test_distributed_checkpointing_is_known_in_each_of_its_calls():
    model, seen = box(a=(1,)), []
    optimizer = optim.Adam(model.parameters())
    for kind in ("step", "state_dict", "load_state_dict"):
        register = getattr(optimizer, f"register_{kind}_pre_hook")
        register(lambda *_, kind=kind: seen.append((kind, distributed_checkpoints.is_the_caller())))
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    assert set(seen) == {("step", True), ("state_dict", True), ("load_state_dict", True)}
    optimizer.state_dict()
    assert seen[-1] == ("state_dict", False)


def test_a_trial_runs_on_real_tensors_under_any_mode():
    with FakeTensorMode(), torch.inference_mode(), torch.device("meta"), private.on_real_tensors():
        tensor = torch.ones(1)
    assert type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_inference()
    assert private.has_layout_test() and all(map(private.fused_kernel, ("adam", "adamw", "sgd")))


def test_a_shared_storage_is_seen_whoever_holds_it():
    ours = (theirs := torch.ones(4)).detach()
    view = theirs[1:]
    del theirs
    assert private.shares_storage(ours)
    del view
    assert not private.shares_storage(ours)


def test_fake_tensors_and_the_warning_of_an_uncaptured_step():
    with FakeTensorMode():
        fake = torch.ones(1)
    assert private.is_fake(fake) and not private.is_fake(torch.ones(1))
    private.silence_capturable_warning(optimizer := types.SimpleNamespace())
    assert next(iter(vars(optimizer))) in inspect.getsource(optim.Optimizer)


def test_an_operators_schema_says_what_it_shares_and_what_it_writes():
    aten, (a, b) = torch.ops.aten, torch.zeros(2, 3)
    assert private.is_view(aten.t.default) and not private.is_view(aten.add.Tensor)
    assert [id(found) for found in private.written_by(aten.add_.Tensor, (a, b), {})] == [id(a)]
    assert [id(found) for found in private.written_by(aten.add.out, (a, a), {"out": b})] == [id(b)]
    assert private.written_by(aten.add.Tensor, (a, b), {}) == []


def test_tree_map_looks_into_the_state_of_a_state_dict():
    model = box(w=(2,))
    optimizer, _ = build(model, groups={"default": {"update_every": 2}})
    model.w.grad = torch.ones(2)
    optimizer.step()
    moved = tree_map_only(torch.Tensor, torch.Tensor.double, optimizer.state_dict())
    assert moved["state"][0]["paramgroups:update_every:sum"].dtype == torch.float64


def test_any_requires_grad_looks_at_each_tensor_of_a_list():
    frozen = [torch.ones(1), torch.nn.Parameter(torch.ones(1), requires_grad=False)]
    assert not private.any_requires_grad([]) and not private.any_requires_grad(frozen)
    assert private.any_requires_grad([*frozen, torch.nn.Parameter(torch.ones(1))])
