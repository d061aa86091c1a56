"""Values on the CUDA path. The reference is eager on the CPU, which shares no code with the null GPU."""

import copy
import io
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxshard
from fxshard import cli
from fxshard.checks.ledger import ledger_of
from fxshard.distributed.world import world_for
from fxshard.rules.ops.attention_dropout import SHARD_GENERATORS
from fxshard.selfcheck import dropout, jobs
from tests.cuda.support import assert_all_ranks_match
from tests.models import small_llama
from tests.null_gpu import nccl
from tests.null_gpu.stubs import counted
from tests.runtime import test_any_program as any_program
from tests.support import assert_identical, assert_same, compiled, fast_links, local, on_all_ranks, split, whole
from tests.workflows.test_launch import ROOT, run
from tests.workflows.test_models import SMOL, flops_share

on_gpus = pytest.mark.ranks(2, backend="nccl", device_type="cuda")


def on_cpu(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, whole(tree))


def check_loss_and_gradients(model, tokens, mesh):
    on_gpu, gpu_tokens = copy.deepcopy(model).cuda(), tokens.cuda()
    # Over a real vocabulary, the rounding of the CPU's float32 softmax alone moves gradients by 2.5e-4.
    logits = model(input_ids=tokens).logits[:, :-1].double()
    (expected := F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).float()).backward()
    nccl.calls.clear()
    with fast_links():
        loss = compiled(on_gpu, mesh, fuse=True, strict=True)(input_ids=gpu_tokens, labels=gpu_tokens).loss
    loss.backward()
    assert_all_ranks_match(list(nccl.calls))
    torch.testing.assert_close(loss.detach().cpu(), expected.detach(), rtol=1e-5, atol=0)
    largest = 0.0
    for weight, reference in zip(on_gpu.parameters(), model.parameters(), strict=True):
        largest = max(largest, (on_cpu(weight.grad) - reference.grad).abs().max() / reference.grad.abs().max())
    print(f"Loss {loss.item():.6f} against {expected.item():.6f}, and gradients within {largest:.1e}", file=sys.stderr)
    assert largest <= 1e-4
    assert flops_share() < 0.6
    assert sum(local(p).numel() for p in on_gpu.parameters()) < 0.6 * sum(p.numel() for p in model.parameters())


@on_gpus
def test_a_llama_equals_eager_in_loss_and_gradients(mesh):
    check_loss_and_gradients(small_llama(layers=1, hidden_size=144), torch.randint(200, (2, 12)), mesh)


@pytest.mark.slow
@on_gpus
def test_pretrained_smollm2_equals_eager_in_loss_and_gradients(mesh):
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)("The capital of France is Paris.", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).train()
    check_loss_and_gradients(model, tokens.input_ids, mesh)


@pytest.mark.slow
def test_the_interpreted_demo_equals_eager():
    assert "Trained on cuda, interpreted" in run(ROOT / "scripts/demo", "--interpret", cwd=ROOT)


@on_gpus
def test_generate_replays_cuda_graphs_and_gives_eagers_tokens(mesh):
    model, prompt = small_llama(layers=1, initializer_range=0.5).eval(), torch.randint(3, 200, (1, 5))
    settings = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    expected, tokens = model.generate(prompt, **settings), []
    config = transformers.CompileConfig(backend="fxshard", mode="reduce-overhead")
    with fast_links():
        counts = counted(lambda: tokens.extend(model.cuda().generate(prompt.cuda(), compile_config=config, **settings)))
    assert tokens[0].tolist() == expected[0].tolist() and len(set(tokens[0].tolist())) > 8
    assert counts.graph_launches == 6 and fxshard.last_plan().comm_bytes  # All but the prompt and a warm-up.


@on_gpus
def test_a_trained_model_is_saved_and_moved_to_the_cpu_and_back(mesh):
    twin, x = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Tanh()), torch.randn(6, 8)
    model = copy.deepcopy(twin).cuda()
    run = compiled(model, mesh, shardings={"0.weight": ("x", None)})
    for call, rows in ((run, x.cuda()), (twin, x)):
        call(rows).sum().backward()
    torch.save(model.state_dict(), file := io.BytesIO())
    assert_identical(torch.load(io.BytesIO(file.getvalue()), "cpu"), twin.state_dict())
    weight = model[0].weight
    assert local(weight).shape == (6, 8) and model.cpu()[0].weight is weight and type(weight) is torch.nn.Parameter
    assert_same([(p, p.grad) for p in model.parameters()], [(p, p.grad) for p in twin.parameters()])
    model.cuda()
    assert_same(on_cpu(run(x.cuda())), twin(x))


@on_gpus
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_split_attention_draws_other_masks_in_each_shard_and_the_same_in_backward(mesh, kernel):
    device = torch.device("cuda", torch.cuda.current_device())
    arguments = getattr(SDPBackend, kernel), world_for(None, device), device
    assert dropout.check_dropout(*arguments).is_right and not fxshard.last_plan().comm_bytes
    with mock.patch.object(SHARD_GENERATORS, "_seed", lambda shard: 7):
        assert dropout.check_dropout(*arguments).note == "two heads have the same mask"


def dropped_weights(query, key, value):
    return F.dropout(F.scaled_dot_product_attention(query, key, value, dropout_p=0.5), 0.25)


def attention_inputs(batch=3, heads=3):
    shape = (batch, heads, 16, 16)
    return [
        t.cuda().requires_grad_()
        for t in (torch.randn(shape), torch.randn(shape), torch.eye(16).repeat(*shape[:2], 1, 1))
    ]


@on_gpus
@pytest.mark.parametrize("seed", range(6))
def test_backward_has_forwards_mask_under_any_plan(mesh, seed):
    """The values are the identity, so their gradient is the transposed result times the tangent."""
    inputs, tangent = attention_inputs(), torch.randn(3, 3, 16, 16).cuda()
    attend = compiled(lambda *a: F.scaled_dot_product_attention(*a, dropout_p=0.5), mesh, solver="random", seed=seed)
    (result := attend(*inputs)).backward(tangent)
    assert not fxshard.last_plan().fallbacks and 0.4 < (result == 0).float().mean() < 0.6
    assert_same(inputs[2].grad, result.mT @ tangent)
    assert_identical(*on_all_ranks(on_cpu(result)))


@on_gpus
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_draws_follow_the_first_ranks_seed_and_make_no_rank_wait_for_its_gpu(mesh, mode):
    inputs = [split(tensor.detach(), mesh) for tensor in attention_inputs()]  # Two rows and one.
    draw = compiled(dropped_weights, mesh, fuse=True, strict=True, mode=mode)

    def draws(first_seed, other_seed):
        torch.manual_seed(other_seed if dist.get_rank() else first_seed)
        return [on_cpu(draw(*inputs)) != 0 for _ in range(3)]

    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        draws(0, 0)
        first, second, third = masks = draws(1, 1)
        assert_identical(draws(1, 2), masks)
        assert not torch.equal(draws(2, 1)[0], first) and not torch.equal(first, second)
        assert not torch.equal(third[0], third[2]) and 0.3 < third.float().mean() < 0.45
        counts = counted(draw, *inputs)
    assert (counts.syncs, counts.graph_launches) == (0, mode != "default")


@on_gpus
def test_a_graph_whose_arguments_are_on_the_cpu_draws_from_the_first_ranks_gpu(mesh):
    torch.manual_seed(dist.get_rank())
    drawn = torch.compile(
        lambda x: torch.randn(8, device="cuda") + x.cuda(), backend="fxshard", options={"fuse": False}
    )
    assert_identical(*on_all_ranks(drawn(torch.ones(8)).cpu()))


@on_gpus
def test_replicas_of_a_weight_get_the_same_gradient_although_their_kernels_round_differently(mesh):
    class Jittery(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: jitter(gradient))

    @torch.library.custom_op("test::jitter", mutates_args=())
    def jitter(x: torch.Tensor) -> torch.Tensor:
        return x * (1 + 1e-6 * dist.get_rank())

    jitter.register_fake(torch.empty_like)
    model, x = torch.nn.Linear(8, 8).cuda(), torch.randn(4, 8).cuda()
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    compiled(lambda x: Jittery.apply(model(x)).square().sum(), mesh)(x).backward()
    gradients = [weight.grad for weight in model.parameters()]
    assert not any(isinstance(gradient, fxshard.ShardedTensor) for gradient in gradients)
    assert_same(gradients, list(expected))
    assert_identical(*on_all_ranks(on_cpu(gradients)))


@pytest.mark.slow
@on_gpus
def test_fxshard_check_passes(mesh):
    hardware = mock.patch(
        "fxshard.selfcheck.collectives.hardware_for", lambda _: fxshard.cost.hardware.BUILT_IN["h100"]
    )
    with fast_links(), hardware, mock.patch.dict(jobs.SCALES, cuda=jobs.Scale(128, 1, 4, 16, 203, 16)):
        cli.main(["check"])


@on_gpus
def test_digests_from_the_device_tell_rounding_from_straying(mesh):
    weight, x, tokens = split(torch.randn(6, 50).cuda(), mesh), torch.randn(5, 50), torch.arange(3).cuda()
    run, rank, step = compiled(lambda x, tokens: (x @ weight.t())[tokens].sum(), mesh), dist.get_rank(), 0
    with pytest.raises(fxshard.ShardingError, match="input x differs"):
        for step in range(40):
            run((x * (1 + rank * (2e-7 if step < 16 else 1e-3))).cuda(), tokens)
    assert 16 <= step < 28
    with pytest.raises(fxshard.ShardingError, match="input tokens differs"):
        run(x.cuda(), tokens + rank)
        ledger_of(world_for(mesh, weight.device)).settle()


@on_gpus
@pytest.mark.parametrize("dim", [1, 2])
def test_flex_attention_trains(mesh, dim):
    """Eager has no backward for it on CPUs, so the reference is attention with the same scores."""
    plain = [torch.randn(shape, requires_grad=True) for shape in [(1, 2, 20, 16)] * 3 + [(2,)]]
    distances = torch.arange(20)[:, None] - torch.arange(20)
    bias = (-plain[3][:, None, None] * distances).masked_fill(distances < 0, -torch.inf)
    (expected := F.scaled_dot_product_attention(*plain[:3], bias[None]).sin().sum()).backward()

    def attend(query, key, value, slopes):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 20, 20, device="cuda")
        return flex_attention(query, key, value, lambda s, b, h, i, j: s - slopes[h] * (i - j), mask).sin().sum()

    ours = [tensor.detach().cuda().requires_grad_() for tensor in plain]
    ours[0] = split(ours[0], mesh, dim)
    with fast_links():
        (actual := compiled(attend, mesh, strict=True)(*ours)).backward()
    assert_same(on_cpu((actual, [t.grad for t in ours])), (expected, [t.grad for t in plain]))
    assert flops_share() < 0.6


@on_gpus
@pytest.mark.parametrize("name", ["masked", "early_exit", "penalty"])
def test_irregular_programs(mesh, name):
    def gradients(run, model, x):
        for _ in range(3):
            model.zero_grad()
            (any_program.penalty if name == "penalty" else any_program.energy)(run(x), x).backward()
        return [weight.grad for weight in model.parameters() if weight.grad is not None]

    parts = {"net": any_program.mlp(), "head": any_program.mlp()}
    eager = parts["net"] if name == "penalty" else any_program.Program(getattr(any_program, name), **parts)
    model, x = copy.deepcopy(eager).cuda(), torch.randn(16, 24, requires_grad=True)
    run = torch.compile(model, backend="fxshard", fullgraph=name == "masked", options={"mesh": mesh, "fuse": False})
    with any_program.splitting():
        actual = gradients(run, model, x.detach().cuda().requires_grad_())
    assert_same(on_cpu(actual), gradients(eager, eager, x))
    assert local(actual[0]).numel() < actual[0].numel()
