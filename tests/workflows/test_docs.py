"""The manual's snippets and links, and the examples."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import fxshard
from tests.models import small_llama
from tests.support import fast_links, local
from tests.workflows.test_launch import ROOT, run, torchrun

PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
SNIPPETS = {
    f"{page}:{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
}


def what_the_reader_has(code, folder):
    model = small_llama(layers=1)
    names = {"torch": torch, "fxshard": fxshard, "transformers": transformers, "folder": folder, "model": model}
    names |= {"batches": torch.randint(200, (2, 2, 8)), "token": torch.tensor([[5]])}
    names["optimizer"] = optimizer = torch.optim.AdamW(model.parameters())
    if "checkpoint.load" in code:
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    if "from_config(config)" in code:
        names["config"] = transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    if "cache" in code:
        names["cache"] = transformers.StaticCache(config=model.config, max_cache_len=16)
        model.requires_grad_(False)(names["token"], past_key_values=names["cache"])
    return names


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs(mesh, tmp_path, name):
    names = what_the_reader_has(SNIPPETS[name], tmp_path / "checkpoint")
    with contextlib.ExitStack() as stack, fast_links():
        stack.callback(os.chdir, os.getcwd())
        os.chdir(tmp_path)
        exec(compile(SNIPPETS[name], name, "exec"), names)
    if "backward()" in SNIPPETS[name] or "materialize" in SNIPPETS[name]:
        assert any(local(p).numel() < p.numel() for p in names["model"].parameters())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file


@pytest.mark.slow
def test_the_first_script_runs_without_torchrun(tmp_path):
    assert "fxshard plan on mesh rank=1" in run(sys.executable, "-c", SNIPPETS["README.md:0"], cwd=tmp_path)


EXAMPLES = {
    "train.py": r"Epoch 3: loss [0-2]\.",
    **{f"with_{stack}.py": r"Final loss [0-2]\." for stack in ("trainer", "accelerate", "lightning")},
    "qlora.py": r"Mean loss 0\.",
    "generate.py": "The same as in eager: True",
    "stencil.py": r"4096@rank.* is at 84\.\d next",
    "stages.py": r"(?s)Scheme: PP 2.*1F1B.*Final loss [0-2]\.",
    "large_checkpoint.py": r"Next: ' four'. Rank 0 holds 5\d%",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(tmp_path, name):
    arguments = [tmp_path / "checkpoints"] * name.startswith(("train", "with_", "qlora"))
    output = torchrun(sys.executable, Path(ROOT, "examples", name).read_text(), tmp_path, arguments=arguments)
    assert re.search(EXAMPLES[name], output), output
