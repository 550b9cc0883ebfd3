import numpy as np
import pytest
import torch
from conftest import cli, losses_of

from clip_voso import Detector
from clip_voso.base.runtime import best_precision
from clip_voso.clip.trainer import PromptTrainer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_precision_follows_the_hardware(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    for native in (True, False):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda native=native: native)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation, native=native: native)
        chosen = [best_precision(torch.device(kind)) for kind in ("cpu", "cuda", "mps")]
        assert chosen == (["bf16", "bf16", "fp16"] if native else ["fp32", "fp16", "fp16"])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_training_follows_fp32(precision, run, quick, tmp_path):
    cli("train", *quick, "--precision", precision, "--out", tmp_path)
    assert losses_of(tmp_path) == pytest.approx(losses_of(run), rel=0.1)


def test_the_image_tower_compiles_as_one_graph(run):
    run_vit = Detector.load(run, device="cpu", precision="fp32").encoder.vit.run
    inputs = torch.randn(2, 3, 32, 32), True, torch.randn(2, 24)
    torch.testing.assert_close(torch.compile(run_vit, fullgraph=True, backend="eager")(*inputs), run_vit(*inputs))


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_scores_follow_the_cpus(precision, run, data):
    paths = sorted(data.rglob("0*.png"))
    detectors = (
        Detector.load(run, device="cpu", precision="fp32"),
        Detector.load(run, device="cuda", precision=precision),
    )
    assert np.corrcoef([[p.score for p in detector.predict(paths)] for detector in detectors])[0, 1] > 0.99


@needs_cuda
@pytest.mark.parametrize("recipe", ["voso", "voso-paper", "locoop"])
def test_a_cuda_step_never_waits_for_the_gpu(recipe, quick, tmp_path, monkeypatch):
    step = PromptTrainer.step

    def strict(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return step(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(PromptTrainer, "step", strict)
    cli("train", *quick, "--recipe", recipe, "--out", tmp_path)
    assert len(losses_of(tmp_path)) == 6
