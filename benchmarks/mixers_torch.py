"""Three of xorjax's mixers in PyTorch, for the decoder of `benchmarks.decoder_torch`.

Each takes states of shape (batch, tokens, width). If it is given `asked`, the positions of shape (batch, asked) that
have a target, then it gives its result at those alone.
"""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.shapes import MAMBA_EXPANSION, MAMBA_KEY_SIZE, TAPS

EPSILON = 1e-5


def at(asked, x):
    """Picks each example's asked positions, or keeps them all if `asked` is None."""
    return x if asked is None else x.gather(1, asked[..., None].expand(-1, -1, x.shape[-1]))


def in_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def visible_from(positions, tokens):
    """Gives the causal mask of queries at these positions, with an axis for the heads."""
    return (torch.arange(tokens) <= positions[..., None]).unsqueeze(-3)


class Attention(nn.Module):
    """Causal softmax attention. Its `form` is "fused" for PyTorch's own kernel, or "plain"."""

    def __init__(self, shape, form):
        super().__init__()
        self.heads, self.form = shape.heads, form
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.o = nn.Linear(shape.width, shape.width)

    def forward(self, x, asked):
        q, k, v = (in_heads(y, self.heads) for y in self._projected(x, asked))
        tokens = x.shape[1]
        visible = visible_from(torch.arange(tokens) if asked is None else asked, tokens)
        if self.form == "plain":
            scores = (q * q.shape[-1] ** -0.5) @ k.mT + torch.where(visible, 0, -torch.inf)
            mixed = scores.softmax(-1) @ v
        elif asked is None:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, visible)
        return self.o(joined(mixed))

    def _projected(self, x, asked):
        if asked is None:
            return self.qkv(x).chunk(3, -1)
        inputs = at(asked, x), x, x
        return map(functional.linear, inputs, self.qkv.weight.chunk(3), self.qkv.bias.chunk(3))


class ShortConvolution(nn.Module):
    """Convolves each feature with a causal filter of its own, whose last tap weighs the token itself."""

    def __init__(self, width):
        super().__init__()
        self.taps = nn.Parameter(torch.empty(TAPS, width).uniform_(-(TAPS**-0.5), TAPS**-0.5))

    def forward(self, x):
        _, tokens, width = x.shape
        padded = functional.pad(x, (0, 0, TAPS - 1, 0))
        if torch.compiler.is_compiling():
            return sum(tap * padded[:, start : start + tokens] for start, tap in enumerate(self.taps))
        # As an image whose channels come last, the input reaches the library's convolution without a copy.
        image = padded[:, None].permute(0, 3, 1, 2)
        return functional.conv2d(image, self.taps.T[:, None, None], groups=width).permute(0, 2, 3, 1).squeeze(1)


class Decay(nn.Module):
    """Turns a logit for each head into a step, and into the logarithm of the state's decay over that step."""

    def __init__(self, heads):
        super().__init__()
        self.log_rate = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.offset = nn.Parameter((0.001 * 100 ** torch.rand(heads)).expm1().log())

    def forward(self, logits):
        step = functional.softplus(logits + self.offset)
        return step, -self.log_rate.exp() * step


class GatedDeltaNet(nn.Module):
    """Gated DeltaNet (Yang et al. 2025), in chunks of so many tokens."""

    def __init__(self, shape, chunk):
        super().__init__()
        self.heads, self.chunk = shape.heads, chunk
        self.qkv = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.convolution = ShortConvolution(3 * shape.width)
        self.write_and_decay = nn.Linear(shape.width, 2 * shape.heads, bias=False)
        self.decay = Decay(shape.heads)
        self.norm = nn.RMSNorm(shape.width // shape.heads, EPSILON)
        self.read_gate = nn.Linear(shape.width, shape.width, bias=False)
        self.o = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x, asked):
        convolved = functional.silu(self.convolution(self.qkv(x)))
        q, k, v = (in_heads(y, self.heads).contiguous() for y in convolved.chunk(3, -1))
        write, decay = self.write_and_decay(x).chunk(2, -1)
        _, log_decay = self.decay(decay)
        q, k = unit_length(q, q.shape[-1] ** -0.5), unit_length(k)
        mixed = delta_rule(q, k, v, write.sigmoid().mT, log_decay.mT, self.chunk)
        return self.o(at(asked, joined(self.norm(mixed)) * functional.silu(self.read_gate(x))))


def unit_length(x, scale=1):
    return x * (scale * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt())


class Mamba2(nn.Module):
    """Mamba-2 (Dao and Gu 2024), in chunks of so many tokens."""

    def __init__(self, shape, chunk):
        super().__init__()
        inner = MAMBA_EXPANSION * shape.width
        self.heads, self.chunk = shape.heads, chunk
        self.vkq_sizes = [inner, MAMBA_KEY_SIZE, MAMBA_KEY_SIZE]
        self.read_gate = nn.Linear(shape.width, inner, bias=False)
        self.vkq = nn.Linear(shape.width, sum(self.vkq_sizes), bias=False)
        self.step = nn.Linear(shape.width, shape.heads, bias=False)
        self.convolution = ShortConvolution(sum(self.vkq_sizes))
        self.convolution_bias = nn.Parameter(torch.zeros(sum(self.vkq_sizes)))
        self.decay = Decay(shape.heads)
        self.skip = nn.Parameter(torch.ones(shape.heads))
        self.norm = nn.RMSNorm(inner, EPSILON)
        self.o = nn.Linear(inner, shape.width, bias=False)

    def forward(self, x, asked):
        convolved = functional.silu(self.convolution(self.vkq(x)) + self.convolution_bias)
        v, k, q = convolved.split(self.vkq_sizes, -1)
        step, log_decay = self.decay(self.step(x))
        written = in_heads(v, self.heads) * step.mT[..., None]
        if asked is None:
            mixed = decaying_sum(q[:, None], k[:, None], written, log_decay.mT, self.chunk)
        else:
            mixed = decaying_sum_at(asked, q, k, written, log_decay)
        mixed = mixed + self.skip[:, None, None] * in_heads(at(asked, v), self.heads)
        return self.o(self.norm(joined(mixed) * functional.silu(self.read_gate(at(asked, x)))))


def in_chunks(size, *tensors):
    """Cuts tensors of shape (batch, heads, tokens, ...) into (batch, heads, chunks, size, ...)."""
    return (x.unflatten(2, (-1, size)).contiguous() for x in tensors)


def decays_in_chunks(log_decay):
    """Gives the decay from a chunk's start to each token, from each token to its end, and between each two tokens."""
    sums = log_decay.cumsum(-1)[..., None]
    is_earlier = torch.ones(sums.shape[-2], sums.shape[-2]).tril()
    between = ((sums - sums.mT) * is_earlier).exp() * is_earlier
    return sums.exp(), (sums[..., -1:, :] - sums).exp(), between


def delta_rule(q, k, v, strength, log_decay, size):
    """Computes the gated delta rule by products within each chunk, and passes a state between the chunks."""
    q, k, v, strength, log_decay = in_chunks(size, q, k, v, strength[..., None], log_decay)
    from_start, to_end, between = decays_in_chunks(log_decay)

    # A token writes its `value`, less what its `eraser` finds in the state at the chunk's start.
    strong_k = strength * k
    overlaps = strong_k @ k.mT * between
    inverse = torch.linalg.solve_triangular(overlaps, torch.eye(size), upper=False, unitriangular=True)
    values, erasers = inverse @ (strength * v), inverse @ (strong_k * from_start)

    state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
    states, writes = [], []
    by_chunk = (x.unbind(2) for x in (values, erasers, k * to_end, from_start[..., -1:, :]))
    for value, eraser, key, kept in zip(*by_chunk, strict=True):
        states.append(state)
        writes.append(value - eraser @ state)
        state = kept * state + key.mT @ writes[-1]

    from_earlier_chunks = (q * from_start) @ torch.stack(states, 2)
    return (from_earlier_chunks + (q @ k.mT * between) @ torch.stack(writes, 2)).flatten(2, 3)


def decaying_sum(q, k, v, log_decay, size):
    """Computes Mamba-2's recurrence by products within each chunk, and by one product between the chunks."""
    q, k, v, log_decay = in_chunks(size, q, k, v, log_decay)
    from_start, to_end, between = decays_in_chunks(log_decay)
    added = k.mT @ (v * to_end)

    *_, between_chunks = decays_in_chunks(log_decay.sum(-1))
    to_chunk_starts = functional.pad(between_chunks[..., :-1, :], (0, 0, 1, 0))
    states = (to_chunk_starts @ added.flatten(-2)).view_as(added)
    return (q @ states * from_start + (q @ k.mT * between) @ v).flatten(2, 3)


def decaying_sum_at(asked, q, k, v, log_decay):
    """Computes the same at a few positions only, as attention would. Only `v` has an axis for the heads."""
    sums = log_decay.cumsum(1)
    visible = visible_from(asked, k.shape[1])
    decay = ((at(asked, sums).mT[..., None] - sums.mT[:, :, None]) * visible).clamp(min=-80).exp()
    return ((at(asked, q) @ k.mT)[:, None] * visible * decay) @ v


MIXERS = {"attention": Attention, "gated_deltanet": GatedDeltaNet, "mamba2": Mamba2}
