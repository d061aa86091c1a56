"""Planning ahead, memory limits, and plans that are saved, cached and explained."""

import copy
import datetime
import html.parser
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import fxshard
from bench.planning import hand_written, run_on_fakes
from fxshard import cli
from fxshard.capture.stand_ins import model_from_config
from fxshard.compiler.ahead.planning import plan_on
from fxshard.compiler.ahead.tracing import trace_model
from fxshard.cost.hardware import BUILT_IN
from fxshard.formats.cache import cache_folder
from fxshard.layout import Mesh
from fxshard.options import Options
from fxshard.planner import planning as planner
from fxshard.planner.progress import Progress
from tests.support import LiveBytes, assert_same, compiled, fast_links, graph_plans, local, on_all_ranks

PLAN_VERSION_1 = Path(__file__).parents[1] / "stored" / "plan_version_1.json"


class Blocks(nn.Module):
    def __init__(self, layers=6, width=128, dropout=0.0):
        super().__init__()
        parts = (nn.LayerNorm, lambda n: nn.Linear(n, 4 * n), lambda n: nn.GELU(), lambda n: nn.Linear(4 * n, n))
        self.layers = nn.ModuleList(
            nn.Sequential(*(part(width) for part in parts), nn.Dropout(dropout)) for _ in range(layers)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def meta_plan(mesh=None, rows=4096, layers=6, width=128, **options):
    with torch.device("meta"):
        model, x = Blocks(layers, width), torch.empty(rows, width)
    return fxshard.make_plan(model, (x,), mesh=mesh or {"x": 2}, **options)


def llama(layers):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return transformers.LlamaConfig(num_hidden_layers=layers, architectures=["LlamaForCausalLM"], **sizes)


@pytest.mark.slow
def test_a_llama_is_planned_for_gpus_from_its_config_and_beats_the_usual_schemes():
    tokens = {name: torch.empty(16, 4096, dtype=torch.int64, device="meta") for name in ("input_ids", "labels")}
    mesh, model = Mesh.from_dict({"dp": 2, "tp": 8}), model_from_config(llama(1), torch.bfloat16)
    trace = trace_model(model, (), {**tokens, "use_cache": False}, "cuda", Progress())
    plan, *others = (
        plan_on(trace, mesh, BUILT_IN["h100"], Options.parse({"shardings": pins})).plan
        for pins in (None, *hand_written(mesh).values())
    )
    assert all(plan.step_seconds <= 1.001 * other.step_seconds for other in others)
    assert plan.peak_bytes < others[0].peak_bytes and plan.gap < 0.02 and plan.fallbacks == []
    assert graph_plans(plan)[0].rank_flops == pytest.approx(graph_plans(plan)[0].flops / 16, rel=0.01)
    assert any("tiled_attention_backward" in str(call.op) for call in trace.graphs[0].captured.graph.calls)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_one_ranks_program_runs_on_fake_tensors_for_512_gpus():
    plan = meta_plan({"a": 8, "b": 8, "c": 8}, rows=1 << 18, layers=1, width=16384, hardware="B200")
    assert plan.peak_bytes < (1 << 18) * 16384 * 4 * 1.5  # Little more than the plain input.
    assert "_c10d_functional" in plan.code() and set(plan.timings) == {"trace", "solve", "lower"}
    assert run_on_fakes(plan, Mesh.from_dict(plan.mesh)) > 20


def test_a_gpu_plan_has_the_flash_kernel_where_there_is_no_mask():
    heads = [torch.empty(8, 8, 1024, 64, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3)]
    plan = fxshard.make_plan(nn.functional.scaled_dot_product_attention, heads, mesh=8, hardware="a100")
    assert "_flash_attention_backward.default" in plan.code() and plan.fallbacks == []


@pytest.mark.slow
def test_a_number_of_devices_gets_the_best_mesh():
    job = {"rows": 8192, "layers": 1, "width": 8192, "hardware": "h100"}
    plan = meta_plan(16, **job)
    shapes = [meta_plan(mesh, **job).step_seconds for mesh in ({"all": 16}, {"x": 2, "y": 8}, {"x": 4, "y": 4})]
    assert plan.step_seconds == pytest.approx(min(shapes)) and plan.step_seconds < max(shapes)


def test_out_of_time_the_search_gives_a_valid_plan_and_its_gap():
    hurried, best = meta_plan(layers=1, time_limit=0), meta_plan(layers=1)
    assert best.gap < 1e-4 and hurried.step_seconds * (1 - hurried.gap) <= best.step_seconds < hurried.step_seconds


def test_graphs_after_a_break_take_the_layouts_before_it():
    def program(x, weight):
        hidden = (x @ weight).relu()
        torch._dynamo.graph_break()
        return (hidden @ weight).sum()

    with torch.device("meta"):
        plan = fxshard.make_plan(program, (torch.empty(4096, 512), nn.Parameter(torch.empty(512, 512))), mesh={"x": 2})
    first, second = (own.assignment for own in graph_plans(plan))
    assert not first.outputs[0].is_replicated and first.outputs[0] in second.inputs


def test_a_model_that_needs_values_cannot_be_planned_ahead():
    with pytest.raises(ValueError, match="needs the values of a tensor"):
        fxshard.make_plan(lambda x: x * 2 if x.sum() > 0 else x, (torch.randn(4),), mesh=2)


def test_if_nothing_fits_the_error_gives_the_least_that_would():
    with pytest.raises(
        fxshard.ShardingError, match=r"(?s)no plan fits: memory_limit is 1.0 MiB.*largest tensors"
    ) as why:
        meta_plan(layers=3, memory_limit="1 mib")
    least = why.value.least_bytes
    assert f"({least} bytes)" in str(why.value) and meta_plan(layers=3, memory_limit=least).peak_bytes <= least


def measured_peak(model, function, x):
    """Of a training step, with what stays between steps."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, foreach=False)

    def step():
        optimizer.zero_grad()
        torch.manual_seed(0)
        function(x).backward()
        optimizer.step()

    step(), step(), optimizer.zero_grad()
    with LiveBytes() as live:
        step()
    return live.peak + x.nbytes + 3 * sum(local(parameter).nbytes for parameter in model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.sampled(2)
def test_a_tighter_limit_lowers_the_measured_peak_and_changes_no_result(mesh):
    start, x, limit, found = Blocks(dropout=0.1), torch.randn(2048, 128), None, []
    for _ in range(2):
        model = copy.deepcopy(start)
        peak, plan = measured_peak(model, compiled(model, mesh, memory_limit=limit), x), fxshard.last_plan()
        assert plan.peak_bytes == pytest.approx(max(on_all_ranks(peak)), rel=0.15), (peak, str(plan))
        assert plan.peak_bytes <= (limit or plan.peak_bytes)
        found.append((peak, [parameter.grad for parameter in model.parameters()]))
        limit = 0.7 * plan.peak_bytes
    assert found[1][0] < 0.78 * found[0][0] and "Backward repeats" in str(plan)
    assert_same(found[1][1], found[0][1])


@pytest.mark.ranks(3)
@pytest.mark.slow
def test_any_plan_with_all_savings_equals_eager(mesh):
    eager, x, saved = Blocks(3, 6).double(), torch.randn(8, 6, dtype=torch.float64), set()
    eager(x).backward()
    every_saving = mock.patch(
        "fxshard.planner.solver.memory_search.MemoryConstrainedSearch._fitted",
        lambda self, outlook, limit: self._taking(outlook.plain, outlook.savings),
    )
    for seed in range(2):
        model = copy.deepcopy(eager)
        model.zero_grad()
        with every_saving, mock.patch("fxshard.compiler.target.device_bytes", return_value=1):
            compiled(model, mesh, solver="random", seed=seed)(x).backward()
        assert_same(*([parameter.grad for parameter in own.parameters()] for own in (model, eager)))
        assignment = graph_plans(fxshard.last_plan())[0].assignment
        saved |= {kind for kind in ("recomputed", "released") if getattr(assignment, kind)}
    assert len(saved) == 2


@pytest.mark.ranks(2)
def test_the_limit_counts_what_training_left_stored_and_fails_on_every_rank(mesh):
    model, x = Blocks(1), torch.randn(4, 128)
    function, weights = compiled(model, mesh), sum(parameter.nbytes for parameter in model.parameters())
    function(x).backward()
    with torch.no_grad():
        function(x)
    held = sum(local(parameter).nbytes for parameter in model.parameters())
    assert fxshard.last_plan()._reports[-1].memory.at_peak["other graphs' state"] == 2 * held
    with pytest.raises(fxshard.ShardingError, match="no plan fits"):
        compiled(Blocks(1), mesh, memory_limit=weights)(x)


def shared_folder():
    return Path(on_all_ranks(cache_folder())[0])


def no_search():
    return mock.patch.object(planner, "MemoryConstrainedSearch", side_effect=AssertionError("it searched"))


@pytest.mark.ranks(2)
def test_a_plan_made_ahead_runs_without_a_search_and_lends_its_layouts_to_other_graphs(mesh):
    path = shared_folder() / "ahead.json"
    ahead = meta_plan(rows=4, layers=1, width=16, shardings={"*.1.weight": (None, "x")})
    ahead.save(path)
    eager, x = Blocks(1, 16), torch.randn(4, 16)
    model = copy.deepcopy(eager)
    function = torch.compile(model, backend="fxshard", options={"plan": path, "fuse": False})
    with no_search():
        assert_same(function(x), eager(x))
    assert local(model.layers[0][1].weight).shape == (64, 8) and fxshard.last_plan().comm_bytes == ahead.comm_bytes

    model = copy.deepcopy(eager)
    with torch.no_grad():
        assert_same(compiled(model, mesh, plan=ahead)(x[:3]), eager(x[:3]))
    assert local(model.layers[0][1].weight).shape == (64, 8)

    for other, message in [
        (Blocks(1, 8), r"layers.0.0.weight is float32\[16\] in the plan, and float32\[8\] in the model"),
        (Blocks(2, 16), r"layers.1.0.weight is missing in the plan"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled(other, mesh, plan=path)(x[:, : other.layers[0][1].in_features].contiguous())
    with pytest.raises(ValueError, match="its mesh is x=2, not a=1 x b=2"):
        compiled(Blocks(1, 16), {"a": 1, "b": 2}, plan=path)(x)


@pytest.mark.ranks(2)
def test_a_second_start_does_no_search_unless_the_cache_is_damaged(mesh):
    def start():
        torch.compiler.reset()
        model = copy.deepcopy(eager)
        assert_same(compiled(model, mesh)(x), eager(x))
        return fxshard.last_plan()

    eager, x = Blocks(1, 16), torch.randn(6, 16)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder), fast_links():
        first = start()
        with no_search():
            assert start().comm_bytes == first.comm_bytes > 0
        for path in Path(folder).rglob("*.json"):
            stored = json.loads(path.read_text())
            stored["graphs"][0]["assignment"]["calls"].reverse()
            path.write_text(json.dumps(stored))
        assert start().timings["solve"] > 0
        for path in (path for path in Path(folder).rglob("*") if path.is_file()):
            path.write_bytes(path.read_bytes()[:100])
        assert start().timings["solve"] > 0 and start().timings["solve"] == 0


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_second_fused_start_neither_traces_nor_lowers(mesh):
    def start(scale=1.0):
        torch.compiler.reset()
        model = copy.deepcopy(eager)
        compiled(lambda x: model(x) * scale, mesh, fuse=True)(x).backward()
        assert_same(
            *([parameter.grad * n for parameter in own.parameters()] for own, n in ((model, 1), (eager, scale)))
        )

    eager, x = Blocks(1, 16), torch.randn(6, 16)
    eager(x).backward()
    names = ("compiler.driver.capture", "lowering.programs.lower")
    stages = [mock.patch(f"fxshard.{name}", side_effect=KeyError(name)) for name in names]
    with mock.patch("fxshard.compiler.cache._FEWEST_NODES", 0), fast_links():
        start()
        with stages[0], stages[1], no_search():
            start()
            with pytest.raises(KeyError, match="capture"):
                start(scale=2.0)
        for path in (cache_folder() / "graphs").iterdir():
            path.write_bytes(path.read_bytes()[:-1])
        start()


def test_a_plan_of_version_1_opens_whole_however_it_was_saved(tmp_path):
    plan, text = fxshard.Plan.load(PLAN_VERSION_1), PLAN_VERSION_1.read_text()
    assert plan.mesh == {"x": 2} and plan.comm_bytes > 0 and "f32[64, 16@x]" in str(plan) and "<svg" in plan.to_html()
    plan.save(tmp_path / "again.json")
    again, first = json.loads((tmp_path / "again.json").read_text()), json.loads(text)
    assert all(again[key] == first[key] for key in ("mesh", "parameters", "layouts", "placements"))
    assert all(again["stored"][name].items() >= row.items() for name, row in first["stored"].items())
    assert again["version"] == 5 and str(fxshard.Plan.load(tmp_path / "again.json")) == str(plan)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "windows.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert str(fxshard.Plan.load(tmp_path / "windows.json")) == str(plan)


def test_sorting_a_plans_keys_keeps_the_order_of_its_axes(tmp_path):
    with torch.device("meta"):
        fxshard.make_plan(nn.Linear(8, 8), (torch.empty(2, 8),), mesh={"z": 2, "a": 2}).save(path := tmp_path / "plan")
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert list(fxshard.Plan.load(path).mesh) == ["z", "a"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text + " " * (64 << 20), "larger than 64 MiB"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: text.replace('"version": 1', '"version": 7'), "has version 7"),
        (lambda text: text.replace('"version": 1', '"version": 1, "mesh": {}'), "'mesh' appears twice"),
        (lambda text: text.replace('["x", 2]', '["x", 3]'), r"layouts\[\d+\] does not fit"),
        (lambda text: text.replace('"layout": ', '"layout": -'), "no layout -"),
        (lambda text: text.replace('"is_trained": true', '"is_trained": "yes"'), "is_trained cannot be 'yes'"),
        (lambda text: text.replace('"dtype": "float32"', '"dtype": "load"'), "unknown dtype"),
    ],
)
def test_a_bad_plan_file_is_refused_with_its_cause(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(change(PLAN_VERSION_1.read_text()))
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        fxshard.Plan.load(tmp_path / "bad.json")


def test_a_failed_save_harms_no_earlier_plan(tmp_path):
    (tmp_path / "plan.json").write_text("earlier")
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        fxshard.Plan.load(PLAN_VERSION_1).save(tmp_path / "plan.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_page_keeps_names_as_text_and_needs_no_other_file():
    class Page(html.parser.HTMLParser):
        tags, words = set(), ""

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            assert all(value.startswith("#") for name, value in attributes if name in ("href", "src"))

        def handle_data(self, data):
            self.words += data

    name, page = "<script>alert(1)</script>", Page()
    with torch.device("meta"):
        model = nn.Sequential()
        model.add_module(name, nn.Linear(1024, 1024))
        model.register_forward_hook(lambda module, args, result: result.histc().sum())
        with torch.no_grad():
            page.feed(fxshard.make_plan(model, (torch.empty(64, 1024),), mesh={name: 2}).to_html())
    assert "script" not in page.tags and {"svg", "details", "polygon"} <= page.tags
    assert [part for part in (name, "Next best", "aten.histc", "test_planning.py:") if part not in page.words] == []


def test_the_command_plans_a_config_and_writes_its_files(tmp_path, capsys):
    llama(1).save_pretrained(tmp_path)
    files = [word for kind in ("save", "html", "code") for word in (f"--{kind}", str(tmp_path / kind))]
    cli.main(["plan", str(tmp_path), "--mesh", "tp=8", "--inference", "--batch", "1", *files])
    printed = capsys.readouterr()
    assert printed.out.startswith(str(fxshard.Plan.load(tmp_path / "save"))) and "tracing the model" in printed.err
    assert "bf16[4096@tp, 4096]" in printed.out and "gate_proj" in (tmp_path / "html").read_text()
    assert "fxshard.attend" in (tmp_path / "code").read_text()

    (tmp_path / "job.py").write_text("import torch\ndef job(): return torch.nn.Linear(8, 8), (torch.empty(2, 8),)")
    with pytest.raises(SystemExit, match="no plan fits"):
        cli.main(["plan", f"{tmp_path}/job.py:job", "--mesh", "2x2", "--memory-limit", "10B", "--quiet"])
    with pytest.raises(SystemExit, match="cannot build"):
        cli.main(["plan", f"{tmp_path}/absent", "--mesh", "2"])


def test_limits_and_paths_as_people_type_them(tmp_path, monkeypatch):
    for typed, nbytes in (("60G", 60e9), ("1.5 Gi", 1.5 * 2**30), (np.float32(4096), 4096), (np.int64(7), 7)):
        assert Options.parse({"memory_limit": typed}).memory_limit == nbytes
    for typed in ("5 min", "5m", "300 seconds", datetime.timedelta(minutes=5), np.int32(300)):
        assert Options.parse({"time_limit": typed}).time_limit == 300
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (plan := fxshard.make_plan(torch.nn.Linear(4, 4), (torch.ones(4),), mesh={"x": 2})).save("~/p.json")
    assert (tmp_path / "p.json").is_file() and not (tmp_path / "~").exists()
    assert fxshard.Plan.load("~/p.json").mesh == plan.mesh
