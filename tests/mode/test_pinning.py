from pathlib import Path

import torch


def test_a_whole_model_from_the_first_release_opens_with_its_pin_handle_and_choice(restored_precision):
    model = torch.load(Path(__file__).with_name("samples") / "pinned_model_v1.pt", weights_only=False)
    conv = torch.backends.cudnn.conv
    conv.fp32_precision = "tf32"
    model[0].forward = lambda _: conv.fp32_precision
    assert model(None) == "ieee"
    model.handle.remove()
    assert model(None) == "tf32"
    with model.exact:
        assert model(None) == "ieee"
