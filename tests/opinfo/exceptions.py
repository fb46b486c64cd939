"""The entries that are not simply held to eager's values, each with its cause."""

import torch

_MASK = "draws a dropout mask"
_WINDOWS = "draws its windows"
_PROJECTION = "starts from a random projection"

# A compiled graph draws other numbers than eager, so only dtypes, shapes and strides are compared.
# That excuses only the samples that do draw: dropout with p=0 is compared in full.
RANDOM = {
    **dict.fromkeys(
        """bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place
        normal.number_mean rand_like randint randint_like randn randn_like uniform""".split(),
        "draws its result",
    ),
    "nn.functional.alpha_dropout": _MASK,
    "nn.functional.dropout": _MASK,
    "nn.functional.dropout2d": _MASK,
    "nn.functional.dropout3d": _MASK,
    "nn.functional.feature_alpha_dropout.with_train": _MASK,
    "nn.functional.fractional_max_pool2d": _WINDOWS,
    "nn.functional.fractional_max_pool3d": _WINDOWS,
    "nn.functional.multi_head_attention_forward": _MASK,
    "nn.functional.rrelu": "draws its slopes in training",
    "nn.functional.scaled_dot_product_attention": _MASK,
    "pca_lowrank": _PROJECTION,
    "svd_lowrank": _PROJECTION,
}
UNDEFINED = dict.fromkeys(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split(),
    "leaves its elements undefined",
)
# Where `aot_eager` differs from eager too: the fault is in torch's tracing, before any backend.
TORCH_FAULTS = dict.fromkeys(
    ["nn.functional.multi_margin_loss", "nn.functional.multilabel_margin_loss"],
    "torch traces the unreduced loss of a 0-d input with shape `[1]`, not `[]`",
)


def _top(x, k, dim=-1, largest=True, sorted=True):
    places = x.argsort(stable=True, dim=dim, descending=largest).narrow(dim, 0, k)
    return torch.return_types.topk((x.gather(dim, places), places))


def _sorted(x, dim=-1, descending=False, stable=False):
    return x.sort(stable=True, dim=dim, descending=descending)


def _kth(x, k, dim=-1, keepdim=False):
    results = (y.narrow(dim, k - 1, 1) for y in x.sort(stable=True, dim=dim))
    return torch.return_types.kthvalue([y if keepdim else y.squeeze(dim) for y in results])


# torch leaves open which of equal elements these give. They are held to eager, or to a stable sort.
WITH_STABLE_TIES = {
    "topk": _top,
    "kthvalue": _kth,
    "sort": _sorted,
    "argsort": lambda *args, **kwargs: _sorted(*args, **kwargs).indices,
}


def _reflected(a, tau, other, left=True, transpose=False):
    identity = q = torch.eye(a.shape[-2], dtype=a.dtype, device=a.device)
    for k in range(tau.shape[-1]):
        v = a.tril(-1)[..., k, None] + identity[:, k, None]
        q = q - tau[..., k, None, None] * (q @ v) * v.mH
    q = q.mH if transpose else q
    return q @ other if left else other @ q


# Eager's gradients of these are NaN if a reflector is singular. They are held to eager, or to this.
WRITTEN_OUT = {
    "ormqr": _reflected,
    "linalg.householder_product": lambda a, tau: _reflected(a, tau, torch.eye(*a.shape[-2:]).to(a)),
}
