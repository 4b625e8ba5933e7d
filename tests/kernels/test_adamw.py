import torch

from megaplug.training import optimizer as ours


def test_kernel_is_pytorchs_adamw_with_clipping_and_skipped_steps(device, monkeypatch):
    monkeypatch.setattr(ours, "is_supported", lambda _: True)
    start = [torch.randn(shape, device=device) for shape in [(70, 33), (5,), (0, 4)]]
    copies = [[torch.nn.Parameter(weight.clone()) for weight in start] for _ in range(2)]
    mine, plain = (torch.optim.AdamW(c, 0.01, (0.9, 0.95), weight_decay=0.1) for c in copies)
    mine.param_groups[0]["peak_lr"] = 0.01
    narrow = {weight: weight.detach().half() for weight in copies[0][:2]}
    copies[0][0].grad_dtype = None

    for step, skip in enumerate([True, False, False, True, False]):
        for one, other in zip(*copies, strict=True):
            gradient = torch.randn_like(one) * (torch.nan if skip else 10.0**-step)
            one.grad = gradient.half() if one is copies[0][0] else gradient
            other.grad = one.grad.to(torch.float32, copy=True)
        norm = torch.nn.utils.clip_grad_norm_(copies[1], 1.0)
        scalars = norm.new_ones(()).double(), norm.double(), 1.0, torch.tensor(skip, device=device)
        ours.update(mine, *scalars, narrow)
        if not skip:
            plain.step()

    torch.testing.assert_close(*copies)
    assert all(torch.equal(copy, weight.half()) for weight, copy in narrow.items())
    states = [optimizer.state_dict()["state"] for optimizer in (mine, plain)]
    torch.testing.assert_close(*states, check_device=False, atol=1e-9, rtol=1e-4)
