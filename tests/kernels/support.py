from itertools import accumulate, pairwise

import torch

from mindtrain.kernels.attention import AttentionContext, attend
from mindtrain.kernels.choice import REFERENCES
from mindtrain.kernels.paged import KVCache, Span, blocks_for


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


def attention_by_formula(q, k, v, window=None):
    """On [..., length, heads, head_width]."""
    group, length = q.shape[-2] // k.shape[-2], q.shape[-3]
    k, v = (x.repeat_interleave(group, dim=-2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5
    distance = torch.arange(length)[:, None] - torch.arange(length)
    is_hidden = (distance < 0) | (distance >= (window or length))
    weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
    return torch.einsum("...hqk,...khd->...qhd", weights, v)


def scattered_cache(rows, length, layers, kv_heads, width, dtype=torch.float32):
    """It starts full of NaN, and each row's blocks lie anywhere."""
    count = blocks_for(length)
    cache = KVCache(layers, rows * count, kv_heads, width, dtype, torch.device("cpu"))
    cache.store.fill_(torch.nan)
    return cache, torch.randperm(rows * count).view(rows, count).tolist()


@torch.no_grad()
def in_pieces(run, inputs, sizes, cache, tables, kernels):
    """Calls run(*piece, view) on each piece of the inputs' rows, and joins the results."""
    results = []
    for start, stop in pairwise([0, *accumulate(sizes)]):
        view = cache.view([Span(table, start, stop) for table in tables], kernels)
        result = run(*(x[:, start:stop].flatten(0, 1)[None] for x in inputs), view)
        results.append(result[0].unflatten(0, (len(tables), -1)))
    return torch.cat(results, dim=1)


def attention_in_pieces(inputs, sizes, kernels, window=None):
    def run(q, k, v, view):
        return attend(
            q, k, v, AttentionContext(view.positions, kv_cache=view, window=window), kernels
        )

    rows, length, *head_shape = inputs[1].shape
    return in_pieces(run, inputs, sizes, *scattered_cache(rows, length, 1, *head_shape), kernels)


def logits_in_pieces(model, ids, sizes):
    shape = model.config
    cache = scattered_cache(*ids.shape, shape.num_layers, shape.kv_heads, shape.head_width)
    return in_pieces(
        lambda ids, view: model(ids, kv_cache=view),
        [ids],
        sizes,
        *cache,
        model.kernels or REFERENCES,
    )


@torch.no_grad()
def assert_ragged_decoding(
    kernels, window, heads=(6, 2, 2), width=10, dtype=torch.float32, **tolerances
):
    """Sequences of many lengths get their last token in one pass."""
    lengths, scale = [1, 2, 16, 17, 33, 150], width**-0.5
    inputs = randoms(*((len(lengths), 150, count, width) for count in heads), dtype=dtype)
    cache, tables = scattered_cache(len(lengths), 150, 1, heads[1], width, dtype)
    for row, length in list(enumerate(lengths))[1:]:
        view = cache.view([Span(tables[row], 0, length - 1)], kernels)
        view.attend(*(x[row, None, : length - 1] for x in inputs), kernels, 0, scale, window)
    view = cache.view([Span(t, n - 1, n) for t, n in zip(tables, lengths, strict=True)], kernels)
    last = range(len(lengths)), [length - 1 for length in lengths]
    ours = view.attend(*(x[last][None] for x in inputs), kernels, 0, scale, window)
    expected = attention_by_formula(*(x.float() for x in inputs), window)[last]
    torch.testing.assert_close(ours[0], expected.to(dtype), **tolerances)
