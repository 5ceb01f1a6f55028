import pytest
import torch
from helpers import catalogue, random_flow, seeded
from safetensors.torch import save_file

import fieldflow as ff
from fieldflow.flows import storage


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "system",
    [
        ff.Phi4Chain(sites=70, b=0.01),
        ff.Phi4(shape=(6, 5), convention="standard", m2=-1, lam=1, h=0.1),
        catalogue("alanine_dipeptide"),
    ],
)
def test_a_loaded_flow_draws_the_same_points(system, dtype, tmp_path):
    flow = random_flow(system).to(dtype)
    ff.save_flow(flow, tmp_path / "flow.safetensors")
    loaded = ff.load_flow(tmp_path / "flow.safetensors")
    torch.testing.assert_close(loaded.sample(5, seeded()), flow.sample(5, seeded()), atol=0, rtol=0)


@pytest.mark.long
def test_a_trained_flow_keeps_its_record(chain_flow, tmp_path):
    ff.save_flow(chain_flow, tmp_path / "flow")
    assert ff.load_flow(tmp_path / "flow").record == chain_flow.record


def test_other_files_are_refused_by_cause(tmp_path, monkeypatch):
    path = tmp_path / "file"
    with pytest.raises(ff.InputError, match="cannot be read"):
        ff.load_flow(path)
    path.write_text("not tensors")
    with pytest.raises(ff.InputError, match="cannot be read"):
        ff.load_flow(path)
    save_file({"a": torch.zeros(1)}, path)
    with pytest.raises(ff.InputError, match="not a flow"):
        ff.load_flow(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 99)
        ff.save_flow(random_flow(ff.Phi4Chain(sites=2)), path)
    with pytest.raises(ff.InputError, match="later release"):
        ff.load_flow(path)
