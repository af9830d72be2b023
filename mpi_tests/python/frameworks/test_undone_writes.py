"""Single cases of a micro-batch's writes to the model, which are undone or refused."""

import gc
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import distinit
import distinit.torch


def run_steps(dist, model, steps, body):
    gradients = distinit.torch.GradientSum(dist, model, 2)
    for step in range(steps):
        for _ in gradients.leaves(step, stream=""):
            body(step)


def test_a_large_weight_is_restored_if_its_first_step_wrote_it_and_else_refused(dist):
    model = torch.nn.Linear(1500, 1500, bias=False)
    torch.nn.init.zeros_(model.weight)
    run_steps(dist, model, 3, lambda _: model.weight.data.add_(1))
    assert model.weight.unique().tolist() == [3]
    with pytest.raises(
        distinit.Error, match=r"'weight' was written .* step 2, .* cannot be undone"
    ):
        run_steps(dist, model, 3, lambda step: model.weight.data[7, 7].add_(step == 2))


def test_a_teacher_as_large_as_its_student_may_begin_to_move_late(dist):
    student, teacher = torch.nn.Linear(4200, 4200), torch.nn.Linear(4200, 4200)
    torch.nn.init.zeros_(teacher.requires_grad_(False).weight)
    model = torch.nn.ModuleList([student, teacher])
    run_steps(dist, model, 3, lambda step: teacher.weight.add_(step == 2))
    assert teacher.weight.max() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.append(torch.nn.BatchNorm1d(1, affine=False)), "'1.running_mean'"),
        (lambda model: model.graph.mul_(2), "'graph' was written"),
    ],
)
def test_a_change_that_cannot_be_undone_names_the_tensor(dist, change, message):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model.register_buffer("graph", torch.eye(2).to_sparse())
    run_steps(dist, model, 1, lambda _: None)
    with pytest.raises(distinit.Error, match=message):
        run_steps(dist, model, 1, lambda _: change(model))


def test_a_write_that_follows_a_plain_counter_is_refused_and_a_total_is_left_alone(dist):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("codebook", torch.zeros(1))
    model.calls = 0

    def count_and_reset(_step):
        model.calls += 1
        model.codebook += model.calls == 7

    run_steps(dist, model, 2, count_and_reset)
    assert model.calls == 4
    with pytest.raises(distinit.Error, match=r"'calls' .* register_buffer"):
        run_steps(dist, model, 2, count_and_reset)
    assert model.codebook == 0


def test_a_layers_own_generator_follows_the_micro_batch(dist):
    model = torch.nn.Linear(1, 1)

    def draws(own_seed, step):
        model.noise = torch.Generator().manual_seed(own_seed)
        leaves = distinit.torch.GradientSum(dist, model, 2).leaves(step, stream="")
        return [torch.rand(1, generator=model.noise).item() for _ in leaves]

    assert draws(1, 0) == draws(2, 0)
    assert len({*draws(1, 0), *draws(1, 1)}) == 4
    assert model.noise.initial_seed() == 1


@pytest.mark.parametrize("teacher_trains", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_a_teacher_that_copies_its_students_statistics_gets_micro_batch_zeros(
    dist, teacher_trains, affine
):
    student = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2, affine=affine))
    teacher = torch.optim.swa_utils.AveragedModel(student).train(teacher_trains)
    gradients = distinit.torch.GradientSum(dist, torch.nn.ModuleList([student, teacher]), 8)
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for step in range(6):
        for leaf in gradients.leaves(step, stream=""):
            teacher.update_parameters(student)
            inputs = torch.randn(4, 2)
            (student(inputs) - teacher(inputs.flip(1)).detach()).square().mean().backward()
            if leaf == 0:
                expected = distinit.fingerprint(teacher.state_dict())
        assert step == 0 or distinit.fingerprint(teacher.state_dict()) == expected
        optimizer.step()
    assert student[1].num_batches_tracked == 48


def test_a_flag_is_undone_with_the_freezing_that_it_records(dist):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    model.is_frozen = False

    def freeze_once(_step):
        if not model.is_frozen:
            model[0].requires_grad_(False)
            model.is_frozen = True
        model(torch.ones(1)).backward()

    run_steps(dist, model, 1, freeze_once)
    assert (model.is_frozen, model[0].bias.requires_grad, model[0].bias.grad) == (True, False, None)
    assert model[1].bias.grad == 2


def test_a_plain_tensor_that_is_written_beside_a_buffer_is_refused(dist):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("queue", torch.zeros(9))
    model.position = torch.zeros((), dtype=torch.long)

    def enqueue(_step):
        model.queue[model.position] = 1
        model.position += 1

    with pytest.raises(distinit.Error, match=r"'position' .* register_buffer"):
        run_steps(dist, model, 1, enqueue)


def test_a_module_that_holds_its_own_sum_is_collected(dist):
    model = torch.nn.Linear(1, 1)
    model.gradients = distinit.torch.GradientSum(dist, model, 1)
    list(model.gradients.leaves(0, stream=""))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_between_steps_no_old_memory_of_the_model_is_held(dist):
    model = torch.nn.Linear(2, 2)
    gradients = distinit.torch.GradientSum(dist, model, 2)
    list(gradients.leaves(0, stream=""))
    memory = StorageWeakRef(model.weight.untyped_storage())
    assert not memory.expired()
    model.double()
    assert memory.expired()


def test_a_micro_batchs_gradients_are_freed_before_the_next_one_runs(dist):
    model, memories = torch.nn.Linear(2, 2), []
    for _ in distinit.torch.GradientSum(dist, model, 3).leaves(0, stream=""):
        assert all(memory.expired() for memory in memories)
        model(torch.ones(2)).sum().backward()
        memories.append(StorageWeakRef(model.weight.grad.untyped_storage()))
        assert not memories[-1].expired()


def test_a_step_that_is_left_leaves_no_trace_in_the_buffers(dist):
    model = torch.nn.BatchNorm1d(2)
    model.register_buffer("seen", torch.zeros(()))
    model.register_buffer("last", torch.zeros(2))
    before = distinit.fingerprint(model.state_dict())
    for leaf in distinit.torch.GradientSum(dist, model, 3).leaves(0, stream=""):
        model.last = model(torch.randn(4, 2))[0].detach()
        model.seen += 1
        assert distinit.fingerprint(model.state_dict()) != before
        if leaf == 1:
            break
    assert distinit.fingerprint(model.state_dict()) == before
