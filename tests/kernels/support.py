import torch


def randoms(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


def assert_same_function(ours, formula, inputs, **tolerances):
    """In its result and its gradients. The formula gets the inputs in fp32."""
    actual, expected = ours(*inputs), formula(*(x.float() for x in inputs))
    grad = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1)).to(actual.dtype)
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, inputs, grad)],
        [expected.to(actual.dtype), *torch.autograd.grad(expected, inputs, grad.float())],
        **tolerances,
    )


def grouped_by_formula(sizes, x, weights):
    return torch.einsum("ti,toi->to", x, weights.repeat_interleave(sizes, dim=0))
