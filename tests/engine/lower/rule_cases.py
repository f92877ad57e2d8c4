"""A row for each rule: an expression, traced on one set of inputs and compared on others.

The names in an expression choose its inputs from `INPUTS`. Each is made at several sizes `n`, so an axis that
depends on `n` must stay free. Verification adds its awkward probes to every row.
"""

import torch


def positive_definite(n):
    a = torch.randn(n, 4, 4)
    return a @ a.mT + 2 * torch.eye(4)


def open_mask(n):
    mask = torch.rand(n, 1, 5, 5) > 0.4
    mask[0, 0, 1] = n % 2 == 0  # a wholly masked row in the later sets only
    return mask


INPUTS = {
    "x": lambda n: torch.randn(n, 6),
    "y": lambda n: torch.randn(n, 6),
    "v": lambda n: torch.randn(3 * n + 1),
    "ties": lambda n: torch.randint(-2, 3, (n, 7)).float(),
    "unit": lambda n: torch.rand(n, 6) * 0.98 + 0.01,
    "d": lambda n: torch.randn(n, 6, dtype=torch.float64) * 3,
    "i": lambda n: torch.randint(-40, 40, (n, 6)),
    "j": lambda n: torch.randint(1, 7, (n, 6)) * torch.tensor([1, -1, 1, -1, 1, 1]),
    "big": lambda n: torch.randint(2**60, 2**62, (n, 6)),
    "k": lambda n: torch.randint(0, 6, (n, 6)),
    "ids": lambda n: torch.randint(0, 6, (n,)),
    "m": lambda n: torch.rand(n, 6) > 0.5,
    "line": lambda n: torch.randn(n, 2, 7 + n),
    "image": lambda n: torch.randn(n, 2, 5 + n, 9 + 2 * n),
    "tile": lambda n: torch.randn(n, 2, 6, 8),
    "volume": lambda n: torch.randn(n, 2, 4, 3 + n, 5),
    "grid": lambda n: torch.randn(n, 3, 4, 2),
    "q": lambda n: torch.randn(n, 4, 5, 8),
    "mask": open_mask,
    "a": lambda n: torch.randn(n, 4, 4) + 3 * torch.eye(4),
    "spd": positive_definite,
    "tall": lambda n: torch.randn(n, 5, 3),
    "b": lambda n: torch.randn(n, 4, 2),
    "wave": lambda n: torch.randn(2, 40 + 8 * n),
    "boxes": lambda n: torch.randint(0, 8, (5 * n, 4)) + torch.tensor([0.0, 0, 4, 4]),
    "rois": lambda n: torch.rand(2 * n, 5) * torch.tensor([3, 12, 12, 20, 20]) - torch.tensor([0, 4, 4, 0, 0]),
    "seq": lambda n: torch.randn(n, 2 + n, 8),
}

CASES = {
    "activations": """
        x.relu(), i.relu(), x.sigmoid(), d.sigmoid(), F.silu(x), F.leaky_relu(x, 0.3), F.leaky_relu(d, 0.3)
        F.prelu(x, W(6)), F.prelu(image, W(2)), aten._prelu_kernel(x, W(1, 6)), F.elu(x), F.elu(d), F.selu(x), F.celu(x, 2)
        F.gelu(x), F.gelu(x, approximate="tanh"), F.gelu(d), F.hardtanh(x), F.hardtanh(i, -3, 3), F.relu6(x * 9)
        F.hardsigmoid(x), F.hardswish(x), F.hardswish(d), F.softplus(x), F.softplus(x, 2, 1), F.softplus(d), F.mish(x)
        F.logsigmoid(x * 90), F.hardshrink(x), F.softshrink(x), x.softmax(0), x.log_softmax(1), x.sum().softmax(0)
        (x * 20).sigmoid().log()
    """,
    "arithmetic": """
        x + y, torch.add(x, i, alpha=2), m + (x > 0), x - 3, torch.sub(x, y, alpha=2), torch.rsub(x, y), m * (x > 0), i / j
        i // j, i % j, i.fmod(j), i.div(j, rounding_mode="trunc"), big // j, big.fmod(j), i % 7, big * big
        x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x.div(y, rounding_mode="floor")
        unit**y, 2**x, x**2, x**3, unit**0.5, unit**-0.5, i**3, i**j, big**k
        -x, -i.to(torch.uint8), x.abs(), x.sign(), i.sign(), (ties * -1).signbit(), x.copysign(-ties[:, 1:])
        x.floor(), x.ceil(), (ties / 2).round(), x.trunc(), 1 / (-unit).trunc(), x.frac(), (ties / 8).round(decimals=1)
        x.maximum(y), x.minimum(i), x.fmax(y), x.fmin(y), x.clamp(-1, 1), x.clamp(1, -1), x.clamp(y), x.clamp_min(0), i.clamp_max(2)
        x.hypot(y), i.gcd(j), i.lcm(j)
    """,
    "attention": """
        sdpa(q, q * 2, q + 1), sdpa(q, q, q, is_causal=True, scale=0.3), sdpa(q, q[:, :2], q[:, 2:], enable_gqa=True)
        sdpa(q, q, q, mask), sdpa(q, q, q, torch.zeros_like(mask).float().masked_fill(~mask, -torch.inf))
        aten._safe_softmax(x.masked_fill(m[:, :1], -torch.inf), 1)
    """,
    "bessel": """
        S.i0(x * 9), S.i0e(d * 9), S.i1(x * 9), S.i1e(d * 9), S.modified_bessel_k0(unit * 20), S.modified_bessel_k1(unit * 20)
        S.scaled_modified_bessel_k0(unit * 20), S.scaled_modified_bessel_k1(unit * 20), S.spherical_bessel_j0(x), S.airy_ai(x * 9)
        S.bessel_j0(x * 9), S.bessel_j1(x * 9), S.bessel_y0(unit * 20), S.bessel_y1(unit * 20)
    """,
    "complex_numbers": """
        C(x, y) * C(y, unit), C(x, y) / C(unit + 1, y), C(x, y) * 2j + 1, x * C(x, y), C(x, y).conj() - y, C(x, y).mT @ C(y, x)
        C(x, y).abs(), C(d, d).abs(), C(x, y).angle(), x.angle(), C(x, y).sgn(), C(x, y).exp(), C(unit, y).log(), C(unit, y).sqrt()
        C(unit, y) ** 3, C(unit + 1, y).reciprocal(), C(x, y) == C(x, x), C(x, y) != 0, C(x, y).isnan(), C(x, y).norm(dim=1)
        torch.polar(unit, y).imag, torch.view_as_complex(x.reshape(-1, 3, 2)).real, x.to(torch.complex128), C(x, y).sum(0)
        torch.cat([C(x, y), x]).flip(1)[1:], torch.where(m, C(x, y), 0), F.pad(C(x, y), (1, 2))
    """,
    "convolution": """
        F.conv1d(line, W(4, 1, 3), W(4), 2, 1, 2, 2), F.conv2d(image, W(3, 2, 2, 3), padding="same"), F.conv3d(volume, W(1, 2, 2, 2, 2))
        F.conv2d(image[0], W(3, 2, 2, 3)), F.conv2d(image.double(), W(4, 1, 2, 3).double(), W(4).double(), (2, 1), (1, 2), (1, 2), 2)
        F.conv_transpose2d(image, W(2, 3, 3, 3), W(3), 2, 1, 1), aten.conv_transpose1d(line, W(2, 2, 3), None, [1], [0], [1], 1, [2])
        F.conv_transpose2d(image.double(), W(2, 2, 3, 2).double(), W(4).double(), (2, 3), 1, (1, 0), 2, 2), aten.conv1d(line, W(1, 2, 2))
        torch.conv_tbc(seq, W(2, 8, 3), W(3), 1)
    """,
    "creation": """
        x.clone(), x.long(), (x * 99).to(torch.int16), m.half(), torch.zeros_like(x).copy_(y[0]), x.new_zeros(x.size(0), 2), x.new_ones(x.shape)
        torch.zeros(x.shape), torch.ones(x.shape), torch.ones_like(i), torch.full(x.shape, 3), x.new_full(x.shape, 2), torch.full_like(x, 4)
        torch.empty(x.shape).fill_(x.sum()), torch.empty_like(x).zero_(), x.new_empty(x.shape).zero_(), torch.empty_strided(x.shape, (6, 1)).zero_()
        torch.arange(x.size(0)), torch.arange(1, x.size(0)), torch.arange(x.size(0), 0, -2), torch.arange(0, x.size(0), 0.5)
        torch.eye(x.size(0)), torch.eye(x.size(0), 3), torch.linspace(-1, 2, x.size(0)), torch._shape_as_tensor(x)
        x.size(0) * 2 // 3 + i, x[: x.size(0) // 2], x / x.size(0) ** 0.5, x.new_zeros(k.max()), x[: (x.size(0) * 0.75).long()]
    """,
    "distances": """
        torch.cdist(x, y), torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist"), torch.cdist(x, y, 1), torch.cdist(ties, ties, 0)
        F.pdist(x), F.pdist(x, 3), x.t().cov(), x.t().cov(fweights=ids + 1, aweights=unit[:, 0]), F.cosine_similarity(x, y)
    """,
    "linalg_ldl": """
        *L.ldl_factor_ex(a - 3 * torch.eye(4)), L.ldl_solve(*L.ldl_factor(a - 3 * torch.eye(4)), b)
    """,
    "linalg_lu": """
        a.inverse(), L.solve(a, b), L.solve(a, b.mT, left=False), a.det(), *L.slogdet(a), spd.logdet(), L.matrix_exp(a / 4)
        *L.lu(tall), *L.lu_factor(a), *torch.lu_unpack(*L.lu_factor(tall.mT)), L.lu_solve(*L.lu_factor(a), b, adjoint=True)
        L.cholesky(spd), torch.cholesky(spd, True) if hasattr(torch.ops.aten, "cholesky") else spd, b.cholesky_solve(a.tril()), a.tril().cholesky_inverse()
        L.solve_triangular(a, b, upper=True), L.solve_triangular(a, b.mT, upper=False, left=False), b.triangular_solve(a, transpose=True)[0]
    """,
    "fourier": """
        fft.fft(x), fft.ifft(C(x, y), norm="ortho"), fft.rfft(wave), fft.irfft(C(x, y), 9), fft.fft2(tile), fft.irfft2(fft.rfft2(image))
        fft.hfft(x), fft.ihfft(x), fft.rfft(x, 600), fft.fft(x, dim=0), fft.fftshift(x)
        torch.stft(wave, 16, 4, 12, torch.hann_window(12), return_complex=True), torch.stft(wave, 8, center=False, normalized=True, return_complex=True)
        torch.istft(torch.stft(wave, 16, window=torch.hann_window(16), return_complex=True) * 2, 16, window=torch.hann_window(16))
        aten.stft.center(wave, 8, return_complex=True)
    """,
    "gamma": """
        (x * 9).lgamma(), d.lgamma(), x.digamma(), d.digamma(), x.polygamma(1), unit.polygamma(3), S.zeta(unit * 4 + 1.1, y.abs() + 0.1)
        (unit * 30).igamma(y.abs() * 20), (unit * 3).igammac(y.abs()), (unit + 2).mvlgamma(2)
        x.erfc(), d.erfc(), S.erfcx(d), S.log_ndtr(d * 9), S.ndtr(x), (unit * 2 - 1).erfinv(), S.ndtri(unit.double() ** 9)
    """,
    "indexing": """
        x.index_select(1, ids), F.embedding(k, W(6, 3)), x.take(k - 3), x.gather(1, k), m.nonzero(), x.masked_select(m), x[m], x[m[:, 0]]
        x[:, ids - 3], q[:, ids % 4, :, ids], q[:, ids[:, None] % 4, ids % 5], F.one_hot(k, 7), F.one_hot(k)
        F.embedding_bag(k, W(6, 3)), F.embedding_bag(k.flatten(), W(6, 3), torch.tensor([0, 2, 2, 7]), mode="max", padding_idx=1)
        F.embedding_bag(k, W(6, 3), mode="sum", per_sample_weights=x), F.embedding(k, x.t() @ x, max_norm=1.0)
        aten._unsafe_masked_index(x, m, [None, ids[:1].expand(6) * 3 - 9], 5)
    """,
    "joining": """
        torch.cat([x, i, torch.tensor([])]), torch.stack([x, y], -1), x.repeat(2, 1, 3), x.repeat_interleave(2, 0), x.flip(0, 1)
        x.repeat_interleave(ids, 0), ids.repeat_interleave(ids), torch.repeat_interleave(ids), x.roll(4, 0), x.roll(-7), x.triu(1), m.tril(-1)
        x.diag_embed(1), x.sum(1).diag(), a.diagonal_scatter(a[:, 0], 0, 1, 2)
    """,
    "logic": """
        x == i, ties != 0, i < 0.5, x <= y, m > (x > 0), i >= j, x.isnan(), (x / ties[:, 1:]).isinf(), i.isnan(), x.isclose(y, 1)
        torch.where(m, x, 2), torch.where(m, x > 0, y > 0), torch.where(m, i.short(), j.short()), x.masked_fill(m, -9)
        ~m, ~i, i & j, i | 3, m ^ (x > 0), x.logical_and(i), m.logical_or(i), i.logical_xor(m), ties.logical_not()
        i << j, i >> j, big << 3, i.to(torch.int8) >> k.to(torch.int8) * 2, i.bitwise_left_shift(k * 13)
    """,
    "matmul": """
        x @ y.t(), x @ y[0], x[0] @ y.t(), x[0].dot(y[0]), a @ b, i @ j.t(), F.linear(x, W(3, 6), W(3)), F.linear(a, W(2, 4)), F.linear(i, j)
        torch.addmm(W(6), x.t(), y, beta=0.5, alpha=2), torch.baddbmm(b, a, b, beta=0), torch.addbmm(W(4, 2), a, b)
        F.bilinear(x, y, W(2, 6, 6), W(2)), torch.einsum("bij,bjk->ki", a, b)
    """,
    "normalisation": """
        F.batch_norm(image, W(2), W(2).abs(), W(2), W(2)), F.batch_norm(image, None, None, training=True)
        aten._native_batch_norm_legit(image, W(2), W(2), W(2), W(2).abs(), False, 0.1, 1e-5)[0]
        F.batch_norm(d, W(6).double(), W(6).abs().double()), F.instance_norm(image, weight=W(2)), F.instance_norm(line.double())
        F.group_norm(q, 2, W(4), W(4)), F.layer_norm(x, [6]), F.layer_norm(q, [5, 8], W(5, 8), W(5, 8)), F.layer_norm(d, [6]), F.rms_norm(x, [6], W(6))
    """,
    "linalg_qr": """
        *L.qr(tall), *L.qr(tall.mT), L.qr(tall, "complete")[0], *tall.geqrf(), L.householder_product(*tall.geqrf()), torch.ormqr(*a.geqrf(), b)
        L.svdvals(tall), L.svdvals(tall.mT), L.svd(tall, False)[0].abs(), L.svd(a)[2].abs(), L.eigvalsh(a), L.eigh(spd)[1].abs()
        L.pinv(tall), L.pinv(spd, hermitian=True), L.matrix_rank(b @ b.mT), L.lstsq(tall, tall[..., :1] + 1, driver="gelsd")[0], L.matrix_norm(a, "nuc")
    """,
    "padding": """
        F.pad(x, (2, -1, 0, 1), value=3), F.pad(m, (1, 1)), F.pad(image, (2, -1, 1, 3), "reflect"), F.pad(image, (-1, 3, 2, 0), "replicate")
        F.pad(image, (2, -1, 1, 3), "circular"), F.pad(x, (0, 0, 0, -x.size(0) % 4))
        aten.constant_pad_nd(x, [1, 1]), aten.reflection_pad1d(line, [1, 2]), aten.replication_pad1d(line, [1, 2]), aten._pad_circular(line, [1, 2])
    """,
    "unfold": """
        F.unfold(image, (2, 3), (2, 1), (1, 0), (1, 2)), F.fold(F.unfold(tile, 3, padding=1, stride=2), (6, 8), 3, padding=1, stride=2)
    """,
    "polynomials": """
        S.chebyshev_polynomial_t(x, k), S.shifted_chebyshev_polynomial_w(unit, k), S.hermite_polynomial_h(x, k), S.hermite_polynomial_he(x, 3)
        S.laguerre_polynomial_l(x, k), S.legendre_polynomial_p(x, j)
    """,
    "pooling": """
        F.max_pool2d(image, 3, 3, 1, ceil_mode=True), F.max_pool1d(line, 2, 3, dilation=3, ceil_mode=True), F.max_pool3d(volume, 2)
        *F.max_pool2d(image.round(), (2, 3), 2, 1, return_indices=True), F.max_pool2d(image.double(), 2), F.max_pool2d(image[0], 2)
        F.avg_pool2d(image, 3, 2, 1, ceil_mode=True), F.avg_pool2d(image, 3, 2, 1, True, False), F.avg_pool2d(image, 2, divisor_override=3)
        F.avg_pool1d(line.double(), 3, 2, 1), F.avg_pool3d(volume, 2), F.avg_pool2d(i[None], 2)
        F.adaptive_avg_pool2d(image, (3, 5)), F.adaptive_avg_pool2d(image, 1), F.adaptive_avg_pool2d(tile, (3, 2)), F.adaptive_avg_pool1d(line, 20)
        *F.adaptive_max_pool2d(image, (4, 3), True), F.adaptive_max_pool1d(line, 3), F.adaptive_max_pool3d(volume, 2), F.adaptive_avg_pool3d(volume, 3)
        aten.max_unpool2d(*F.max_pool2d(tile, 2, return_indices=True), [6, 8])
    """,
    "reductions": """
        x.sum(), x.sum(0, True), big.sum(1), m.sum(), x.mean(), x.mean(1), x[m].mean(), x.prod(), i.prod(0), big.prod(1), m.any(), m.all(1), i.any(0)
        m._is_all_true(), (m | ~m)._is_all_true(), m._is_any_true(), (m & ~m)._is_any_true()
        x.max(), x.min(), i.amax(0), m.amin(1), ties.argmax(), ties.argmin(1), *ties.max(1), *ties.min(0, True)
        x.var(1), x.std(), *torch.var_mean(x, 0), *torch.std_mean(x, 1, correction=0), (x * 50).logsumexp(1), x.cumsum(0), m.cumsum(1)
        x.norm(dim=1), x.norm(1), x.norm(3, 0), x.norm(torch.inf), ties.norm(0, 1), F.normalize(x)
    """,
    "resampling": """
        up(image, scale_factor=2), up(image, scale_factor=1.7), up(image, (5, 31)), up(line, 9, mode="nearest-exact"), up(volume, scale_factor=0.6)
        up(image, scale_factor=2, mode="bilinear"), up(image, scale_factor=1.7, mode="bilinear"), up(image, (1, 3), mode="bilinear")
        up(image, (9, 4), mode="bilinear", align_corners=True), up(line, 5, mode="linear"), up(volume, (2, 7, 3), mode="trilinear")
        up(image, (9, 4), mode="bicubic"), up(image.double(), scale_factor=1.5, mode="bicubic", align_corners=True), up(image, (3, 4), mode="area")
        up(image, (3, 5), mode="bilinear", antialias=True), up(image, (20, 4), mode="bicubic", antialias=True), aten.upsample_nearest2d(image, [4, 4])
        up((image > 0).byte() * 255, (9, 4), mode="bicubic"), up((image > 0).byte() * 200, (3, 20), mode="bilinear", antialias=True)
        F.grid_sample(image, grid, align_corners=False), F.grid_sample(image, grid, "nearest", "border", True)
        F.grid_sample(image, grid, "bicubic", "reflection", False), F.grid_sample(image, grid, "bilinear", "reflection", True)
        F.affine_grid(x.reshape(-1, 2, 3), image.shape, False), F.pixel_shuffle(q, 2)
    """,
    "scans": """
        x.cumprod(0), i.cumprod(1), *ties.cummax(1), *ties.cummin(0), (x * 50).logcumsumexp(0)
    """,
    "scatter": """
        x.scatter(1, k, y), x.scatter(1, k[:, :2], 7), x.scatter_add(1, k, y), m.scatter_add(1, k, x > 0), x.half().scatter_add(1, k, ties[:, 1:].half())
        *(x.scatter_reduce(1, k, y, how, include_self=own) for how in ("prod", "mean", "amax", "amin") for own in (False, True))
        W(6, 6).index_add(0, ids, x, alpha=2), W(6, 6).index_copy(0, ids, x), x.index_fill(1, ids - 3, 5), W(6, 6).index_reduce(0, ids, x, "amax")
        x.put(k, y, True), x.index_put((m,), torch.tensor(3.0)), x.index_put((m,), y[m]), W(6, 6).index_put((ids, ids - 3), x[:, 0], True)
        x.masked_scatter(m, y), x.as_strided_scatter(y[:2, :2], (2, 2), (3, 1), 1)
    """,
    "searching": """
        torch.searchsorted(x.sort()[0], y), torch.searchsorted(ties[0].sort()[0], ties, right=True), torch.bucketize(x, torch.linspace(-1, 1, 5))
        torch.isin(i, j), torch.isin(k, torch.tensor([1, 4]), invert=True), *ties.unique(return_inverse=True, return_counts=True), *aten._unique(i)[:1]
        *m.long().unique(dim=1, return_inverse=True), *ties.unique_consecutive(return_inverse=True, return_counts=True), m.long().unique_consecutive(dim=1)
        ids.bincount(), ids.bincount(x[:, 0], 9), x.histc(5), x.histc(4, -1, 1), *x.histogram(4), x.histogram(torch.tensor([-1.0, 0, 2]), density=True)[0], m.nonzero_static(size=9)
        aten._histogramdd_from_bin_cts(b, [2, 3], weight=b[..., 0].abs(), density=True), *aten._histogramdd_bin_edges(b, [2, 3], range=[0, 1, -1, 2.0])
        torch.histogramdd(b, 3)[0], aten._histogramdd_from_bin_tensors(b, [torch.tensor([-1.0, 0, 2])] * 2)
    """,
    "segments": """
        *(torch.segment_reduce(x, how, offsets=k.abs().sort()[0], axis=1) for how in ("max", "mean")), torch.segment_reduce(x.t(), "prod", lengths=torch.tensor([2, 0, 4]), initial=2)
        F.ctc_loss(a.transpose(0, 1).log_softmax(2), k[:, :3] % 3 + 1, ids % 2 + 3, ids % 4, reduction="none")
    """,
    "sorting": """
        *x.sort(), *ties.sort(stable=True, descending=True), *d.sort(0), *m.sort(stable=True), *x.topk(3), *x.topk(2, 0, False), big.argsort()
        *x.kthvalue(2), x.median(), *x.median(0), *x.log().nanmedian(1), x.log().nanmedian(), ties.mode()[0]
        x.quantile(0.3), x.quantile(torch.tensor([0.0, 0.45, 1]), 1, True), x.log().nanquantile(0.6, 0, interpolation="midpoint")
    """,
    "transcendental": """
        *(getattr(torch, name)(x) for name in "exp sin cos tan atan sinh cosh tanh asinh erf expm1 exp2 reciprocal".split())
        *(getattr(torch, name)(unit) for name in "sqrt rsqrt log log2 log10 log1p asin acos atanh".split()), (unit + 1).acosh(), i.sin()
        *(getattr(torch, name)(d) for name in "tan atan sinh cosh asinh erf expm1".split()), (d.abs() + 1).acosh(), (d * 1e-9).log1p() * 1e9
        *(getattr(torch, name)(unit.double()) for name in "asin acos atanh log2".split()), (2.0**k).log2().floor(), (10.0**k).log10().floor()
        x.atan2(y), ties[:, 1:].atan2(-ties[:, :6]), *x.frexp(), x.nextafter(y) - x == 0, (x.nextafter(y) - x) * 1e7
    """,
    "views": """
        x.view(-1, 3), x.reshape(2, x.size(0), 3), q.flatten(1), x[None].squeeze(0), x.unsqueeze(-1), q.permute(3, 0, 2, 1), x.t().contiguous(), x.detach()
        x[:, None].expand(-1, 3, -1), x[1:-1], x[-3:], x[:9:2], x.narrow(1, -4, 2), x[-1], x[:, 2], *x.split([1, 5], 1), *x.split(4, 1), *x.chunk(4, 1)
        *x.unbind(1), x.diagonal(1), a.diagonal(-1, 2, 1), v.unfold(0, 4, 2), x.as_strided((2, 3), (1, 2), 1)
        x.slice_scatter(y[:, :2], 1, 1, 5, 2), x.slice_scatter(y[1:], 0, 1), x.select_scatter(y[0], 0, -1)
    """,
    "vision": """
        tv.nms(boxes, boxes[:, 0], 0.3), tv.nms(boxes.double(), boxes[:, 1].double(), 0.2)
        tv.roi_align(image, rois, 0.5, 2, 3, 2, False), tv.roi_align(image.double(), rois.double(), 0.7, 3, 2, -1, True), *tv.roi_pool(image, rois, 0.5, 2, 3)
        *tv.ps_roi_align(image, rois, 0.5, 2, 1, -1), tv.ps_roi_pool(image, rois, 0.5, 1, 2)[0]
        tv.deform_conv2d(image, W(4, 1, 1, 3), image.repeat(1, 6, 1, 1), image.repeat(1, 3, 1, 1), W(4), 1, 1, 0, 2, 1, 2, 2, 2, True)
    """,
}
