"""Continuous batching with CUDA graphs and the paged kernel, against one eager process on the CPU."""

import pytest
import torch

from tests.cuda.interpret.test_values import on_gpus
from tests.integrations.test_batching import PAGES, answers, held, pair, prompts
from tests.null_gpu.stubs import counted


@pytest.mark.slow
@on_gpus
def test_requests_get_eagers_tokens(mesh):
    (model, twin), requests, results = pair({"x": 2}, "gemma3_text", fuse=True), prompts(3, 17, 5), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        expected, _ = answers(twin, requests, do_sample=False)
    counts = counted(lambda: results.extend(answers(model.cuda(), requests, PAGES, do_sample=False)))
    assert [row[:2] for row in results[0]] == [row[:2] for row in expected]
    torch.testing.assert_close([row[2] for row in results[0]], [row[2] for row in expected], rtol=1e-4, atol=1e-4)
    assert counts.graph_launches and held(results[1]) == 0.5
