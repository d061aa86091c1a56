"""Random programs of views, writes, shifts, reductions and products on aliased arguments, in nested autocast regions.

Hypothesis draws a `Case` of plain data. Each step is tried in eager mode as it is drawn, so only valid programs remain.
The program becomes Python source, which Dynamo traces as it would a user's.
"""

import dataclasses
import itertools
import re
import sys
import types

import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import fxshard
from fxshard.capture.writes import written_tensors
from fxshard.ir.graph import leaves
from tests.ranks import device_mesh
from tests.support import whole
from tests.surroundings import Hooked, Surroundings

SIZES = st.sampled_from([4, 3, 5, 2, 6, 1, 7, 9])
KINDS = ["write", "write", "write", "window", "view", "view", "shift", "compute", "compute", "mark", "break"]
KINDS += ["enter autocast", "enter autocast", "leave autocast"]
AUTOCASTS = ["torch.bfloat16", "torch.float16", "enabled=False"]


@dataclasses.dataclass(frozen=True)
class Case:
    shapes: tuple  # Of the bases, which own the memory.
    specs: tuple  # For each base: None for plain, or its spec.
    calls: tuple  # For each call, an expression for each argument in terms of the bases `b`.
    source: str
    needs_grad: tuple
    mesh: tuple
    mode: str  # "eager" runs the program without compiling it. Otherwise the solver.
    seed: int
    fuse: bool = False
    autocast: torch.dtype | None = None  # Around each call.
    surroundings: frozenset = frozenset()  # See tests/surroundings.py.


def draw_slice(draw, size):
    start = draw(st.integers(0, size - 1))
    return f"{start}:{draw(st.integers(start + 1, size))}:{draw(st.sampled_from([1, 1, 2, 3]))}"


def draw_any_slice(draw, size):
    """Its bounds may be missing, negative or out of range."""
    start, stop = (draw(st.one_of(st.just(""), st.integers(-size - 1, size + 1))) for _ in range(2))
    return f"{start}:{stop}:{draw(st.integers(1, 4))}"


def draw_window(draw, shape, lengths):
    """Strided slices that select `lengths` elements along the dims of `shape`."""
    slices = []
    for size, length in zip(shape, lengths, strict=True):
        step = draw(st.integers(1, min(3, (size - 1) // max(1, length - 1)) or 1))
        start = draw(st.integers(0, size - 1 - (length - 1) * step))
        slices.append(f"{start}:{start + (length - 1) * step + 1}:{step}")
    return f"[{', '.join(slices)}]"


def draw_stencil(draw, values, name):
    """A window of a tensor, and a sum of other windows of it or of its likes."""
    shape = values[name].shape
    lengths = [max(1, size - draw(st.integers(0, 4))) for size in shape]
    likes = st.sampled_from([other for other in sorted(values) if values[other].shape == shape])
    terms = [draw(likes) + draw_window(draw, shape, lengths) for _ in range(draw(st.integers(1, 4)))]
    return name + draw_window(draw, shape, lengths), f"0.25 * ({' + '.join(terms)})"


def draw_shift(draw, values, name):
    tensor = values[name]
    dim = draw(st.integers(0, tensor.ndim - 1))
    size = tensor.shape[dim]
    shift, width, step = draw(st.integers(-size, size)), draw(st.integers(1, size)), draw(st.integers(1, 3))
    rows = f"{name}.movedim({dim}, -1).reshape(1, -1, {size})"
    mode = draw(st.sampled_from(["constant", "reflect", "replicate", "circular"]))
    kernel = f"torch.arange(1.0, {width + 1}, dtype=torch.float64).cos().expand(2, {tensor.numel() // size}, -1)"
    forms = [
        draw_stencil(draw, values, name)[1],
        f"{name}.roll({shift}, {dim}) - {name}.roll(1, {dim})",
        f"torch.nn.functional.pad({rows}, ({shift}, {step}), {mode!r})",
        f"{name}.diff({step}, {dim})",
        f"{name}.unfold({dim}, {width}, {step}).sum(-1)",
        f"{name}.flip({dim})",
        f"torch.conv1d({rows}, {kernel}, stride={step}, padding={abs(shift)})",
        f"torch.avg_pool1d({rows}, {width}, {step}, {width // 2})",
        f"{name}.cumsum({dim})",
        f"{name}.detach().topk({width}, {dim})[0]",
    ]
    return draw(st.sampled_from(forms))


def draw_view(draw, tensor):
    """A suffix that makes a view."""
    if tensor.ndim == 0 or tensor.numel() == 0:
        return ".unsqueeze(0)"
    dim = draw(st.integers(0, tensor.ndim - 1))
    size, lead = tensor.shape[dim], ":, " * dim
    kind = draw(st.sampled_from(["slice", "slices", "select", "transpose", "reshape", "unsqueeze", "chunk", "other"]))
    if kind == "slice":
        return f"[{lead}{draw_slice(draw, size)}]"
    if kind == "slices":
        return f"[{', '.join(draw_any_slice(draw, size) for size in tensor.shape[: dim + 1])}]"
    if kind == "select":
        return f"[{lead}{draw(st.integers(-size, size - 1))}]"
    if kind == "transpose":
        return f".transpose({dim}, {draw(st.integers(0, tensor.ndim - 1))})"
    if kind == "reshape":
        rows = draw(st.sampled_from([n for n in range(1, tensor.numel() + 1) if tensor.numel() % n == 0]))
        return ".reshape(-1)" if rows == 1 else f".reshape({rows}, -1)"
    if kind == "unsqueeze":
        return f".unsqueeze({dim})"
    if kind == "chunk":
        return f".chunk(2, {dim})[-1]"
    return draw(
        st.sampled_from(
            [".detach()", ".squeeze()", ".diagonal()", ".view(torch.int64).view(torch.float64)", f"[{lead}1:1]"]
        )
    )


def draw_operand(draw, values, target):
    """An expression that broadcasts to `target`, cut from any value that is large enough."""
    name = draw(st.sampled_from(sorted(values)))
    other = values[name]
    if other.shape == target.shape and draw(st.booleans()):
        return name
    if other.ndim <= target.ndim and other.ndim and other.numel():
        lengths = [n if n <= have else 1 for n, have in zip(target.shape[-other.ndim :], other.shape, strict=True)]
        starts = [draw(st.integers(0, have - n)) for n, have in zip(lengths, other.shape, strict=True)]
        return f"{name}[{', '.join(f'{a}:{a + n}' for a, n in zip(starts, lengths, strict=True))}]"
    return f"{name}.sum()"


def draw_index(draw, size, unique):
    chosen = draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=3, unique=unique))
    return f"torch.tensor({chosen})", len(chosen)


def draw_write(draw, values, name):
    tensor = values[name]
    operand = draw_operand(draw, values, tensor)
    # Eager leaves the result undefined where a source overlaps its destination.
    if any(torch._C._is_alias_of(tensor, value) for key, value in values.items() if operand.startswith(key)):
        operand += ".clone()"
    forms = [
        f"{name}.add_({operand})",
        f"{name}.mul_(0.5)",
        f"{name}.copy_({operand})",
        f"{name}.tanh_()",
        f"{name}.fill_(1.5)",
        f"{name}.masked_fill_({operand} > 0.123, -1.0)",
        f"torch.mul({name}, {operand}, out={name})",
        f"torch._foreach_sub_([{name}], 0.25)",
        f"{name}[{name} < 0.123] = 0.75",
    ]
    if tensor.ndim and tensor.numel():
        dim = draw(st.integers(0, tensor.ndim - 1))
        lead, (index, count) = ":, " * dim, draw_index(draw, tensor.shape[dim], unique=True)
        rows = f"{name}.narrow({dim}, 0, {count}).cos()"
        lanes = f"{index}.view({[-1 if d == dim else 1 for d in range(tensor.ndim)]})"
        forms += [
            f"{name}[{lead}{index}] = 2.0",
            f"{name}[{lead}{index} - {tensor.shape[dim]}] = {rows}",
            f"{name}.index_copy_({dim}, {index}, {rows})",
            f"{name}.index_add_({dim}, {index} // 2, {rows})",
            f"{name}.scatter_({dim}, {lanes}, 3.0)",
            f"{name}.scatter_add_({dim}, {lanes} // 2, {rows})",
            f"{name}[{lead}{draw_slice(draw, tensor.shape[dim])}] *= -2",
            f"{name}.cumsum_({dim})",
        ]
    return draw(st.sampled_from(forms))


def draw_computation(draw, values, name):
    tensor = values[name]
    operand = draw_operand(draw, values, tensor)
    forms = [
        f"{name} + {operand}",
        f"{name} * {operand}",
        f"{name}.sin()",
        f"{name}.clone()",
        f"{name}.sum()",
        f"{name} * 1.0",
    ]
    if tensor.ndim and tensor.numel():
        dim = draw(st.integers(0, tensor.ndim - 1))
        index, _ = draw_index(draw, tensor.shape[dim], unique=False)
        forms += [
            f"{name}.sum({dim})",
            f"{name}.mean({dim}, keepdim=True)",
            f"{name}.detach().amax({dim})",
            f"{name}.softmax({dim})",
            f"torch.cat([{name}, {name}.cos()], {dim})",
            f"{name}.index_select({dim}, {index})",
            f"{name}.roll(1, {dim})",
            f"{name}[{':, ' * dim}{index}]",
        ]
    if tensor.ndim >= 2:
        forms += [f"{name} @ {name}.transpose(-1, -2)", f"{name}.transpose(-1, -2) @ ({name} * {operand})"]
    return draw(st.sampled_from(forms))


def draw_rounding(draw, values, name):
    """A float32 product that only permutes. It rounds as autocast says, and alike in any order of sums."""
    size = values[name].shape[-1]
    return f"{name}.float() @ torch.eye({size}, dtype=torch.float32).roll({draw(st.integers(0, size - 1))}, 0)"


def draw_spec(draw, ndim, mesh):
    spec = [[] for _ in range(ndim)]
    for axis in draw(st.permutations(range(len(mesh)))):
        if ndim and (dim := draw(st.integers(0, ndim))) < ndim:
            spec[dim].append(axis)
    return tuple(map(tuple, spec))


def make_bases(shapes, needs_grad, place=lambda number, tensor: tensor):
    """The leaves, and the bases: copies of those leaves that need a gradient, so that they may be written to."""
    generator = torch.Generator().manual_seed(0)
    leaves = [
        place(at, torch.randn(shape, generator=generator, dtype=torch.float64)) for at, shape in enumerate(shapes)
    ]
    return leaves, [
        leaf.requires_grad_().clone() if grad else leaf for leaf, grad in zip(leaves, needs_grad, strict=True)
    ]


def draw_arguments(draw, bases):
    expressions = []
    for _ in range(draw(st.integers(1, 3))):
        expression = f"b[{draw(st.integers(0, len(bases) - 1))}]"
        for _ in range(draw(st.sampled_from([0, 1, 1, 2]))):
            longer = expression + draw_view(draw, eval(expression, {"b": bases, "torch": torch}))
            expression = longer if is_valid(longer, {"b": bases}) else expression
        expressions.append(expression)
    return tuple(expressions)


def draw_other_arguments(draw, bases, first):
    """Arguments of the same shapes, and often the same strides, that alias in another way."""
    expressions = []
    for expression in first:
        like, number = eval(expression, {"b": bases, "torch": torch}), draw(st.integers(0, len(bases) - 1))
        reach = sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True)) + 1
        if like.numel() and reach <= bases[number].numel() and like.requires_grad == bases[number].requires_grad:
            offset = draw(st.integers(0, bases[number].numel() - reach))
            expression = f"b[{number}].as_strided({tuple(like.shape)}, {like.stride()}, {offset})"
        expressions.append(expression)
    return tuple(expressions)


def is_valid(statement, names):
    try:
        exec(statement, {"torch": torch, "fxshard": NoMarks, "mesh": None}, names)
    except (RuntimeError, IndexError):
        return False
    return True


class NoMarks:
    @staticmethod
    def mark_sharding(tensor, mesh, spec):
        _ = tensor.grad_fn  # A mark is a use, and eager rejects any use of some views once their base is written to.
        return tensor


class IgnoredMarks:
    """Unlike `NoMarks`, this never breaks a graph."""

    @staticmethod
    def mark_sharding(tensor, mesh, spec):
        return tensor


@st.composite
def cases(draw, meshes, modes=("random", "random", "random", "ilp", "eager")):
    mesh, mode = draw(st.sampled_from(meshes)), draw(st.sampled_from(modes))
    shapes = tuple(draw(st.lists(st.lists(SIZES, min_size=1, max_size=3).map(tuple), min_size=1, max_size=2)))
    shapes += shapes[:1] * draw(st.integers(0, 1))
    needs_grad = tuple(draw(st.sampled_from([False, False, True])) for _ in shapes)
    specs = tuple(draw_spec(draw, len(shape), mesh) if draw(st.integers(0, 3)) < 3 else None for shape in shapes)
    _, bases = make_bases(shapes, needs_grad)
    calls = (draw_arguments(draw, bases),)
    calls += tuple(draw_other_arguments(draw, bases, calls[0]) for _ in range(draw(st.integers(0, 2))))

    values = {f"v{at}_": eval(expression, {"b": bases, "torch": torch}) for at, expression in enumerate(calls[0])}
    header, lines = f"def program({', '.join(values)}):", []
    depth, rounded = 0, []
    for _ in range(draw(st.integers(1, 8))):
        name, new = draw(st.sampled_from(sorted(values, reverse=True))), f"v{len(values)}_"
        kind = draw(st.sampled_from(KINDS))
        if kind in ("window", "shift") and not (values[name].ndim and values[name].numel()):
            continue
        if kind.endswith("autocast"):
            if kind == "enter autocast":
                lines.append("    " * depth + f"with torch.autocast('cpu', {draw(st.sampled_from(AUTOCASTS))}):")
            depth = depth + 1 if kind == "enter autocast" else max(0, depth - 1)
            product = f"low{len(rounded)}"  # It is returned too, so that its dtype is compared.
            line = (
                f"{product} = {draw_rounding(draw, values, name)}; "
                if values[name].ndim and values[name].numel()
                else ""
            )
            line += f"{new} = {product}.double()" if line else "pass"
            if is_valid(line, values) and values.pop(product, None) is not None:
                rounded.append(f"{product}.detach()")
                lines.append("    " * depth + line)
            else:
                values.pop(product, None)
                lines.append("    " * depth + "pass")
            continue
        if kind == "write":
            line = draw_write(draw, values, name)
        elif kind == "window":
            window, source = draw_stencil(draw, values, name)
            line = window + draw(st.sampled_from([f" = {source}", f" += {source}", f" = {name}.sum()"]))
        elif kind == "shift":
            line = f"{new} = {draw_shift(draw, values, name)}"
        elif kind == "view":
            line = f"{new} = {name}{draw_view(draw, values[name])}"
        elif kind == "compute":
            line = f"{new} = {draw_computation(draw, values, name)}"
        elif mode == "eager":
            continue
        elif kind == "mark":
            line = f"fxshard.mark_sharding({name}, mesh, {draw_spec(draw, values[name].ndim, mesh)})"
        else:
            line = "torch._dynamo.graph_break()"
        if is_valid(line, values):
            lines.append("    " * depth + line)
    returned = draw(st.lists(st.sampled_from(sorted(values, reverse=True)), max_size=3))
    source = "\n    ".join([header, *lines, f"return [{', '.join(returned + rounded)}]"])
    autocast = draw(st.sampled_from([None, torch.bfloat16, torch.float16])) if rounded else None
    return Case(shapes, specs, calls, source, needs_grad, mesh, mode, draw(st.integers(0, 1000)), autocast=autocast)


def observe(case, program, place=lambda number, tensor: tensor):
    """All that a caller can see."""
    originals, bases = make_bases(case.shapes, case.needs_grad, place)
    seen, outputs, around = {}, [], Surroundings(case.surroundings, program, originals, bases)

    def run(*args):
        with torch.autocast("cpu", case.autocast, enabled=case.autocast is not None):
            return program(*args)

    for number, call in enumerate(case.calls):
        args = [around.disguised(eval(expression, {"b": bases, "torch": torch})) for expression in call]
        results = around.call(run, args)
        outputs += results
        seen[f"call {number}"] = {
            "outputs": whole(results),
            "arguments": whole(args),
            "bases": whole(bases),
            "identities": [a is b for a in results for b in [*args, *results]],
            "require grad": [tensor.requires_grad for tensor in results],
        }
    if losses := [tensor.sin().sum() for tensor in [*outputs, *bases] if tensor.requires_grad]:
        sum(losses).backward()
        trained = itertools.compress(originals, case.needs_grad)
        seen["gradients"] = [torch.zeros(t.shape, dtype=t.dtype) if t.grad is None else whole(t.grad) for t in trained]
    with torch.inference_mode("inference mode" in case.surroundings), torch.no_grad():
        seen |= around.afterwards()
        for number, tensor in enumerate([*bases, *outputs]):
            tensor.add_(1.0)
            seen[f"after write {number}"] = whole([*bases, *outputs])
    return seen, bases


def define(case, library, mesh):
    # Dynamo finds the globals of a function that it inlines through the module of that name.
    module = types.ModuleType(f"random_program_of_{library.__name__}")
    sys.modules[module.__name__], names = module, vars(module)
    names |= {"torch": torch, "fxshard": library, "mesh": mesh}
    exec(case.source, names)
    return Hooked(names["program"]) if "module hook" in case.surroundings else names["program"]


class RejectsUndefined(TorchDispatchMode):
    """Eager's result is undefined where a source overlaps its destination, as it may once the aliasing changes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for target in written_tensors(func, args, kwargs or {}):
            for other in leaves(torch.Tensor, (args, kwargs)):
                if other is not target and torch._C._is_alias_of(other, target):
                    ours, theirs = addresses(target), addresses(other)
                    if not torch.equal(ours, theirs) and torch.isin(ours, theirs).any():
                        raise RuntimeError("undefined")
        result = func(*args, **(kwargs or {}))
        # Nor is it defined if it shows memory that was never written, as a circular pad that crops everything does.
        return result.fill_(torch.nan) if "empty" in func.name() and result.is_floating_point() else result


def addresses(tensor):
    every = torch.arange(0, tensor.untyped_storage().nbytes(), tensor.element_size())
    return every.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def is_defined(case):
    if reference(case) is None:  # Under a dispatch mode autograd misses some writes that it would reject.
        return False
    with RejectsUndefined():  # It would not see another thread's ops.
        return reference(dataclasses.replace(case, surroundings=case.surroundings - {"thread"})) is not None


def reference(case):
    """What eager gives, or None if it rejects the program or its values are too wild to compare."""
    try:
        seen, _ = observe(case, define(case, NoMarks, None))
    except RuntimeError:
        return None
    tensors = [t for t in torch.utils._pytree.tree_leaves(seen) if isinstance(t, torch.Tensor) and t.numel()]
    return seen if all(t.abs().max() < 1e4 for t in tensors) else None


def fails_in_dynamo_alone(case):
    """With any backend, Dynamo cannot look at some views whose base has been written to, or write to a subclass."""
    for library in (NoMarks, IgnoredMarks):
        torch.compiler.reset()
        try:
            observe(case, torch.compile(define(case, library, None), backend="eager"))
        except (torch._dynamo.exc.InternalTorchDynamoError, AssertionError, NameError):
            return True
    return False


def check(case):
    """Runs on every rank."""
    mesh = device_mesh(case.mesh, "cpu")

    def place(number, tensor):
        return tensor if case.specs[number] is None else fxshard.mark_sharding(tensor, mesh, case.specs[number])

    program = define(case, fxshard, mesh)
    if case.mode != "eager":
        options = {"mesh": mesh, "fuse": case.fuse, "solver": case.mode, "seed": case.seed}
        if case.mode == "pipeline":
            options |= {"solver": "random", "pipeline": mesh.mesh_dim_names[0]}
        program = torch.compile(program, backend="fxshard", options=options)
    try:
        actual, bases = observe(case, program, place)
    except (torch._dynamo.exc.InternalTorchDynamoError, AssertionError, NameError) as error:
        if not re.search("from user code|name '__subclass_", str(error)) or not fails_in_dynamo_alone(case):
            raise
        return
    torch.testing.assert_close(actual, reference(case), rtol=1e-7, atol=1e-7)
    for fallback in fxshard.last_plan().fallbacks if case.mode != "eager" and fxshard.last_plan() else ():
        # Running eagerly would hide any fault. These are torch's own limits, or a backward that eager rejects.
        excused = re.search("view chain|invalid gradient|modified by an inplace operation", fallback.reason)
        assert "cannot trace" not in fallback.reason or excused, fallback
    for base, shape, spec in zip(bases, case.shapes, case.specs, strict=True):
        if spec is not None:
            expected = fxshard.mark_sharding(torch.zeros(shape), mesh, spec).to_local().shape
            assert base.to_local().shape == expected, "a stored tensor changed its layout"
