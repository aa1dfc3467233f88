"""Outputs, gradients and running statistics of compiled layers, against plain torch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

SIGNAL, IMAGE, VOLUME, TOKENS = (3, 4, 19), (3, 4, 9, 10), (2, 4, 5, 6, 5), (3, 7, 8)


class Call(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def first(layer):
    return Call(lambda x, layer: layer(x)[0], layer)


def cases(**builders):
    return pytest.mark.parametrize(("build", "shape"), builders.values(), ids=builders.keys())


def randomized(module):
    """Norms start as the identity, which would hide mistakes in their weights and statistics."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return module


@cases(
    plain=(lambda: nn.Conv1d(4, 5, 3), SIGNAL),
    strided=(lambda: nn.Conv1d(4, 5, 5, stride=3, padding=2), SIGNAL),
    stride_past_kernel=(lambda: nn.Conv1d(4, 5, 2, stride=4), SIGNAL),
    dilated=(lambda: nn.Conv1d(4, 5, 3, dilation=3, padding=1), SIGNAL),
    padding_past_kernel=(lambda: nn.Conv1d(4, 2, 2, padding=4), SIGNAL),
    same_even=(lambda: nn.Conv1d(4, 5, 4, padding="same"), SIGNAL),
    unbatched=(lambda: nn.Conv1d(4, 5, 3), (4, 19)),
    one_sample=(lambda: nn.Conv2d(1, 1, 3), (1, 1, 6, 5)),
    pointwise=(lambda: nn.Conv2d(4, 5, 1, bias=False), IMAGE),
    pointwise_strided=(lambda: nn.Conv2d(4, 5, 1, stride=2), IMAGE),
    uneven=(lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (0, 2), (1, 2)), IMAGE),
    grouped=(lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), IMAGE),
    multiplier=(lambda: nn.Conv2d(4, 8, 3, groups=4), IMAGE),
    depthwise=(lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4), IMAGE),
    depthwise_strided=(lambda: nn.Conv2d(4, 4, 5, 2, 2, groups=4), (2, 4, 21, 16)),
    depthwise_small=(lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=4), (2, 4, 5, 1)),
    depthwise_long=(lambda: nn.Conv1d(4, 4, 7, 3, 4, 2, groups=4), (2, 4, 150)),
    depthwise_transposed=(lambda: nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4), IMAGE),
    winograd_1d=(lambda: nn.Conv1d(32, 48, 5, padding=2), (16, 32, 37)),
    winograd_1d_short=(lambda: nn.Conv1d(32, 32, 3), (16, 32, 50)),
    winograd_2d=(lambda: nn.Conv2d(32, 40, 3, padding=1), (8, 32, 11, 14)),
    winograd_row=(lambda: nn.Conv2d(48, 48, (1, 3), padding=(1, 0)), (16, 48, 3, 18)),
    winograd_transposed=(lambda: nn.ConvTranspose2d(40, 32, 3), (8, 40, 10, 10)),
    long_signal=(lambda: nn.Conv1d(1, 2, 40, 4, 19), (2, 1, 3000)),
    transposed=(lambda: nn.ConvTranspose1d(4, 5, 4, 3, 1, 2), SIGNAL),
    transposed_grouped=(lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2), IMAGE),
    transposed_unit_stride=(lambda: nn.ConvTranspose2d(4, 2, 3, output_padding=1, dilation=2), IMAGE),
    reflect=(lambda: nn.Conv2d(4, 5, 3, padding=(2, 1), padding_mode="reflect"), IMAGE),
    replicate=(lambda: nn.Conv1d(4, 5, 3, padding=2, padding_mode="replicate"), SIGNAL),
    circular=(lambda: nn.Conv2d(4, 5, 3, padding=1, padding_mode="circular"), IMAGE),
    volume=(lambda: nn.Conv3d(4, 3, 3, (1, 2, 1), 1), VOLUME),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_match_torch(build, shape, assert_matches_torch):
    assert_matches_torch(build(), torch.randn(shape))


MAX_POOLS = {
    "halving": (lambda: nn.MaxPool1d(2), (3, 4, 20)),
    "remainder": (lambda: nn.MaxPool1d(3), SIGNAL),
    "long": (lambda: nn.MaxPool1d(7, 3, 2), SIGNAL),
    "square": (lambda: nn.MaxPool2d(2), (3, 4, 8, 10)),
    "overlapping": (lambda: nn.MaxPool2d(3, 2, 1), IMAGE),
    "ceil_dilated": (lambda: nn.MaxPool2d((2, 3), (2, 3), 1, 2, ceil_mode=True), IMAGE),
    "unbatched": (lambda: nn.MaxPool2d(2), (4, 9, 10)),
    "volume": (lambda: nn.MaxPool3d(2), VOLUME),
    "adaptive": (lambda: nn.AdaptiveMaxPool2d((4, 3)), IMAGE),
    "whole": (lambda: nn.AdaptiveMaxPool1d(1), SIGNAL),
    "after_relu": (lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), IMAGE),
    "beside_relu": (lambda: Call(lambda x: F.max_pool1d(y := x.relu(), 2) + y[..., :9]), SIGNAL),
    "relu_changed": (lambda: Call(lambda x: F.max_pool1d(x.detach().relu().neg_(), 2) * x[..., :9]), SIGNAL),
    "indices": (lambda: Call(lambda x: torch.add(*F.max_pool2d(x, 3, 2, 1, return_indices=True))), IMAGE),
}


@cases(**MAX_POOLS)
@pytest.mark.parametrize("ties", [False, True])
def test_max_pooling_sends_the_gradient_to_the_first_of_equal_values(build, shape, ties, assert_matches_torch):
    assert_matches_torch(build(), torch.randn(shape).round() if ties else torch.randn(shape))


@cases(
    average=(lambda: nn.AvgPool1d(3), SIGNAL),
    padded=(lambda: nn.AvgPool2d(3, 2, 1), IMAGE),
    ceil=(lambda: nn.AvgPool2d((2, 3), 2, 1, ceil_mode=True, count_include_pad=False), IMAGE),
    divisor=(lambda: nn.AvgPool2d(2, divisor_override=3), IMAGE),
    volume=(lambda: nn.AvgPool3d(2), VOLUME),
    adaptive=(lambda: nn.AdaptiveAvgPool2d((4, 13)), IMAGE),
    adaptive_1d=(lambda: nn.AdaptiveAvgPool1d(5), SIGNAL),
    whole=(lambda: nn.AdaptiveAvgPool2d(1), IMAGE),
    power=(lambda: nn.LPPool2d(2, 3, 2), IMAGE),
    nearest=(lambda: nn.Upsample(scale_factor=2), IMAGE),
    nearest_fraction=(lambda: nn.Upsample(scale_factor=1.7), SIGNAL),
    nearest_exact=(lambda: nn.Upsample((5, 14), mode="nearest-exact"), IMAGE),
    linear=(lambda: nn.Upsample(scale_factor=2.5, mode="linear"), (2, 2, 700)),
    bilinear=(lambda: nn.Upsample((20, 7), mode="bilinear"), IMAGE),
    corners=(lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), IMAGE),
    bicubic=(lambda: nn.Upsample(scale_factor=(2, 1.5), mode="bicubic"), IMAGE),
    shuffle=(lambda: nn.PixelShuffle(2), IMAGE),
    unshuffle=(lambda: nn.PixelUnshuffle(2), (3, 2, 6, 8)),
    channel_shuffle=(lambda: nn.ChannelShuffle(2), IMAGE),
    unpool=(lambda: Call(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)), IMAGE),
    patches=(lambda: nn.Unfold(3, stride=2), IMAGE),
    crop=(lambda: nn.ConstantPad2d((2, -1, -2, 1), 0.5), IMAGE),
)
def test_averaging_and_resizing_match_torch(build, shape, assert_matches_torch):
    assert_matches_torch(build(), torch.randn(shape))


@cases(
    batch=(lambda: nn.BatchNorm2d(4), IMAGE),
    batch_flat=(lambda: nn.BatchNorm1d(4, momentum=0.3), (6, 4)),
    batch_bare=(lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False), SIGNAL),
    batch_twice=(lambda: Call(lambda x, norm: norm(norm(x).sin()), nn.BatchNorm1d(4)), SIGNAL),
    batch_alike=(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4)), SIGNAL),
    batch_after_conv=(lambda: nn.Sequential(nn.Conv2d(4, 1, 3), nn.BatchNorm2d(1)), IMAGE),
    instance=(lambda: nn.InstanceNorm2d(4, affine=True), IMAGE),
    instance_tracked=(lambda: nn.InstanceNorm1d(4, track_running_stats=True), SIGNAL),
    group=(lambda: nn.GroupNorm(2, 4), IMAGE),
    group_bare=(lambda: nn.GroupNorm(1, 4, affine=False), SIGNAL),
    layer=(lambda: nn.LayerNorm(8), TOKENS),
    layer_wide=(lambda: nn.LayerNorm([9, 10], bias=False), IMAGE),
    layer_bare=(lambda: nn.LayerNorm(8, elementwise_affine=False), (8,)),
    rms=(lambda: nn.RMSNorm(8, eps=1e-6), TOKENS),
    local_response=(lambda: nn.LocalResponseNorm(3), IMAGE),
    unit=(lambda: Call(F.normalize), TOKENS),
    weight=(lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 5, 3)), SIGNAL),
)
@pytest.mark.parametrize("training", [True, False])
def test_norms_match_torch(build, shape, training, assert_matches_torch):
    assert_matches_torch(randomized(build()).train(training), torch.randn(shape) * 2 + 1)


ACTIVATIONS = [
    nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid,
    nn.Tanh, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Softplus, nn.Softsign, nn.LogSigmoid, nn.Tanhshrink,
    nn.Softshrink, nn.Hardshrink, nn.GLU,
]  # fmt: skip


@pytest.mark.parametrize(
    "layer",
    [
        *(kind() for kind in ACTIVATIONS),
        *(kind(inplace=True) for kind in (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Hardswish)),
        *(nn.GELU("tanh"), nn.PReLU(7), nn.Threshold(0.5, 2), nn.RReLU().eval()),
        *(nn.Softmax(1), nn.Softmin(-1), nn.LogSoftmax(0)),
    ],
    ids=repr,
)
def test_activations_match_torch(layer, assert_matches_torch):
    assert_matches_torch(nn.Sequential(nn.Linear(8, 6), layer), 6 * torch.randn(TOKENS))


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.Hardtanh()], ids=repr)
def test_gradients_at_an_activations_corners_are_torchs(layer, assert_matches_torch):
    assert_matches_torch(layer, torch.arange(-2.0, 8.0))


CAUSAL = nn.Transformer.generate_square_subsequent_mask(7)


def block(**options):
    return nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True, **options)


def padding(x):
    """Depends on the data, and never hides the first token."""
    return (x[..., 0] > 0.5) & (torch.arange(7) > 0)


class MaskedByBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(block(), 2)
        self.register_buffer("mask", CAUSAL.isinf())

    def forward(self, x):
        return self.encoder(x, self.mask)


@cases(
    rnn=(lambda: first(nn.RNN(8, 5, nonlinearity="relu")), TOKENS),
    gru=(lambda: first(nn.GRU(8, 5, batch_first=True)), TOKENS),
    gru_deep=(lambda: first(nn.GRU(8, 5, 2, bidirectional=True, bias=False)), TOKENS),
    gru_state=(lambda: Call(lambda x, gru: gru(x, x[:1, :, :5].contiguous())[1], nn.GRU(8, 5)), TOKENS),
    lstm=(lambda: first(nn.LSTM(8, 5, batch_first=True)), TOKENS),
    lstm_deep=(lambda: Call(lambda x, lstm: lstm(x)[1][1], nn.LSTM(8, 5, 2, bidirectional=True)), TOKENS),
    lstm_projected=(lambda: first(nn.LSTM(8, 5, proj_size=3)), TOKENS),
    cells=(lambda: Call(lambda x, gru, lstm: lstm(gru(x))[0], nn.GRUCell(8, 5), nn.LSTMCell(5, 4)), (3, 8)),
    attention=(lambda: Call(lambda x, heads: heads(x, x, x)[0], nn.MultiheadAttention(8, 2)), TOKENS),
    attention_weights=(
        lambda: Call(lambda x, heads: heads(x, x[:2, :, :5], x[1:])[1], nn.MultiheadAttention(8, 4, kdim=5)),
        TOKENS,
    ),
    causal=(lambda: Call(lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)), IMAGE),
    hidden_rows=(lambda: Call(lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :7] > 1)), TOKENS),
    encoder=(block, TOKENS),
    encoder_prenorm=(lambda: block(norm_first=True, activation="gelu"), TOKENS),
    encoder_padded=(lambda: Call(lambda x, layer: layer(x, src_key_padding_mask=padding(x)), block()), TOKENS),
    encoder_masked=(MaskedByBuffer, TOKENS),
    decoder=(
        lambda: Call(
            lambda x, layer: layer(x, x.flip(1), CAUSAL.to(x.dtype)),
            nn.TransformerDecoderLayer(8, 2, 12, dropout=0.0, batch_first=True),
        ),
        TOKENS,
    ),
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_sequence_layers_match_torch(build, shape, training, assert_matches_torch):
    assert_matches_torch(build().train(training), torch.randn(shape))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}], ids=str)
def test_embeddings_add_up_the_gradients_of_repeated_tokens(options, assert_matches_torch):
    assert_matches_torch(nn.Embedding(5, 6, **options), torch.randint(5, (3, 7)))


def test_tied_parameters_get_both_gradients_and_frozen_ones_none(assert_matches_torch):
    model = nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 6).requires_grad_(False), nn.Tanh(), nn.Linear(6, 5))
    model[3].weight = model[0].weight
    assert_matches_torch(model, torch.randint(5, (3, 7)))


LOSSES = {
    "cross_entropy": lambda x, t: F.cross_entropy(x, t.argmax(1)),
    "weighted": lambda x, t: F.cross_entropy(x, t.argmax(1), t[0] + 1, ignore_index=2, label_smoothing=0.1),
    "soft_labels": lambda x, t: F.cross_entropy(x, t, reduction="none"),
    "per_pixel": lambda x, t: F.cross_entropy(x.view(2, 4, 3, 2), t.view(2, 4, 3, 2).argmax(1)),
    "binary": lambda x, t: F.binary_cross_entropy(x.sigmoid(), t),
    "logits": lambda x, t: F.binary_cross_entropy_with_logits(x, t, pos_weight=t[0]),
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "smooth_l1": F.smooth_l1_loss,
    "huber": F.huber_loss,
    "kl": lambda x, t: F.kl_div(x.log_softmax(1), t, reduction="batchmean"),
    "cosine": F.cosine_similarity,
    "poisson": F.poisson_nll_loss,
    "soft_margin": lambda x, t: F.soft_margin_loss(x, (t - 0.2).sign()),
    "triplet": lambda x, t: F.triplet_margin_loss(x, t, t.roll(1, 0)),
    "one_hot": lambda x, t: x * F.one_hot(t.argmax(1), 6),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES.keys())
def test_losses_match_torch(loss, assert_matches_torch):
    assert_matches_torch(Call(lambda x: loss(x[0], x[1].detach().softmax(1))), torch.randn(2, 8, 6))


def write_into_slices(x):
    y = torch.zeros(3, 9, 8, dtype=x.dtype)
    row = y[:, 2]
    y[:, 1:8] = x
    y.transpose(0, 2)[::3] *= 2
    y[0, -1].add_(x[1, 1])
    return y + row.unsqueeze(1)


def write_by_index(x):
    y = x * 2
    y[y < 0] = 0.5
    y[:, [4, 1]] = x[:, :2].exp()
    return y.index_add(2, torch.tensor([0, 0]), x[..., 3:5])


def write_into_views(x):
    y = x * 2
    y.permute(2, 0, 1)[1:3].sin_()
    y.view(21, 8)[4].zero_()
    mask = torch.ones_like(x.detach())
    mask.unbind(1)[2].copy_(x.detach()[:, 0])
    mask.split(3, 2)[1].mul_(2)
    mask.split([1, 2])[1].add_(1)
    return mask[1].t_().mean(1) * y * mask


def reshape_in_place(x):
    y = x[0] * 2
    y.unsqueeze_(0).transpose_(1, 2)
    return y.mul_(3)


EXPRESSIONS = {
    "slices": lambda x: x[1:, -5::2, None, :-1] + x[0, 3, 1:],
    "joins": lambda x: torch.cat([torch.stack(x.unbind(1), -1), x.mT.expand(3, 8, 7), x[:, :0].mT], 2),
    "chunks": lambda x: torch.sub(*x.chunk(2, -1)) * x.split([3, 4, 1], 2)[1],
    "reshapes": lambda x: x.permute(2, 0, 1).reshape(4, 42).T.flatten()[:, None].expand(-1, 2).reshape(8, -1),
    "repeats": lambda x: x.repeat(2, 1, 2, 1).repeat_interleave(2, 1).roll(3, 2).flip(0, 3),
    "triangles": lambda x: x.tril() + x.triu(2) + x.diagonal(1, 1, 2).sum(),
    "windows": lambda x: x.unfold(1, 3, 2),
    "indexing": lambda x: x[torch.arange(3), x[:, :, 0].argmax(1)] + x[[0, -1], :, [2, 3]].sum() + x[:, [1, 1]].sum(1),
    "gather": lambda x: x.gather(1, x.argsort(1)[:, :3]) + x.topk(3, 1).values + x.sort(1).values[:, 2:5],
    "extremes": lambda x: x.max(1).values + x.amin(1) + x.max() + torch.maximum(x[:, 0], x[:, 1]),
    "moments": lambda x: x.std(1) + x.var(1, unbiased=False) + x.norm(dim=1) + x.logsumexp(1) + x.norm(p=1),
    "running": lambda x: x.cumsum(1) + x.diff(dim=1).square().mean(),
    "products": lambda x: torch.einsum("bij,bkj->bik", x, x) @ x[0] + (x[0] @ x[1, 0]).dot(x[2, :, 0]),
    "elementary": lambda x: x.abs().log1p() + x.expm1() + (x * x + 1).rsqrt().log2() + x.atan() + 2**x + x.erf(),
    "polar": lambda x: x[0].atan2(x[1]) + x[0].hypot(x[2]) + x.round().atan2(x.detach().floor() + 0.5) + x.asinh(),
    "rounding": lambda x: x.floor() * x + x.clamp(-1, 0.5) + x % 0.7 + x.div(0.3, rounding_mode="trunc"),
    "selection": lambda x: torch.where((x > 0) | ~(x > -1), x, 0.1 * x).masked_fill((x > 1).any(1, True), 3),
    "bilinear": lambda x: F.bilinear(x[0, :, :2], x[1, :, :3], x[:, :2, :3]),
    "write_into_slices": write_into_slices,
    "logic": lambda x: x * torch.where(x > 0, x < 1, x < -1) * (x != 0).all(1, True) * (x.argmin(2, True) // 3 % 2),
    "double": lambda x: x.double().relu().log1p().to(x.dtype) + x.min(1, True).values + x.fmod(0.7) + x.abs().log10(),
    "write_into_views": write_into_views,
    "write_by_index": write_by_index,
    "reshape_in_place": reshape_in_place,
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS.keys())
def test_tensor_expressions_match_torch(expression, assert_matches_torch):
    assert_matches_torch(Call(expression), torch.randn(TOKENS))
