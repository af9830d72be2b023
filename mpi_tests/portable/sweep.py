"""Prints a digest for each of PyTorch's and NumPy's operations, to compare between CPUs.

sweep.py [PART...]    catalogue, elementwise, draws, layers, optimizers, numpy; all by default
"""

import hashlib
import itertools
import math
import random
import sys
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
SAMPLES_FROM_CATALOGUE = 4


def bytes_of(value):
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg()
        if dense.is_complex():
            dense = torch.view_as_real(dense)
        value = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    value = np.asarray(value)
    if value.dtype.kind in "fc":
        # The emulator does not pass on the sign and payload of a NaN as a CPU does.
        value = np.where(np.isnan(value), np.nan, value)
    return value.tobytes() if value.dtype.kind in "fciub" else b""


def report(name, compute):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    digest = hashlib.sha256()
    try:
        for value in tree_leaves(compute()):
            digest.update(bytes_of(value))
        result = digest.hexdigest()[:16]
    except (AssertionError, RuntimeError, TypeError):
        result = "unsupported"
    print(name.replace("torch.", ""), result, sep="\t", flush=True)


def uniform(*shape, dtype=torch.float32):
    return (torch.rand(shape, dtype=torch.float64) * 2 - 1).to(dtype)


def with_gradients(function, *inputs, parameters=()):
    for value in tree_leaves(inputs):
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.is_leaf:
            value.requires_grad_()
    return and_gradients(function(*inputs), [*tree_leaves(inputs), *parameters])


def and_gradients(result, inputs):
    def tracked(values):
        return [v for v in values if isinstance(v, torch.Tensor) and v.requires_grad]

    outputs = [v for v in tracked(tree_leaves(result)) if v.layout == torch.strided]
    if not outputs or not tracked(inputs):
        return result
    weights = [uniform(*output.shape, dtype=output.dtype) for output in outputs]
    return result, torch.autograd.grad(outputs, tracked(inputs), weights, allow_unused=True)


def catalogue():
    """Every operator that PyTorch tests itself, on its own small inputs."""
    from torch.testing._internal.common_methods_invocations import op_db

    def run(op, dtype):
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype, has_gradient), 24))
        samples.sort(key=lambda sample: -sum(map(torch.numel, tensors_in(sample))))
        return [
            and_gradients(op(sample.input, *sample.args, **sample.kwargs), tensors_in(sample))
            for sample in samples[:SAMPLES_FROM_CATALOGUE]
        ]

    def tensors_in(sample):
        values = tree_leaves((sample.input, sample.args, sample.kwargs))
        return [value for value in values if isinstance(value, torch.Tensor)]

    for op, dtype in itertools.product(op_db, FLOATS[:2]):
        # QEMU faults on the lanes that a gather has masked out.
        if "grid_sample" in op.name:
            continue
        if dtype in op.supported_dtypes("cpu") and not op.has_nondeterministic_output:
            report(f"catalogue {op.full_name} {dtype}", lambda op=op, dtype=dtype: run(op, dtype))


def elementwise():
    """Many arguments of many sizes, since a kernel may round differently for only a few."""
    names = """abs acos acosh asin asinh atan atanh cos cosh digamma erf erfc erfinv exp exp2 expm1
        i0 lgamma log log10 log1p log2 logit reciprocal rsqrt sigmoid sin sinc sinh sqrt tan tanh"""
    activations = "celu elu gelu hardswish logsigmoid mish selu silu softplus softsign tanhshrink"
    functions = {name: getattr(torch, name) for name in names.split()}
    functions |= {name: getattr(F, name) for name in activations.split()}
    functions |= {f"pow {power}": lambda x, power=power: x**power for power in (0.5, -0.5, 1.7, 3)}
    for name in ("atan2", "div", "hypot", "logaddexp", "pow", "xlogy"):
        functions[name] = lambda x, name=name: getattr(torch, name)(x.abs(), x.flip(0))
    functions["gelu tanh"] = lambda x: F.gelu(x, approximate="tanh")
    functions["sqrt_"] = lambda x: x.clone().sqrt_()
    functions["foreach_sqrt"] = lambda x: torch._foreach_sqrt([x])
    for name in ("normal", "exponential", "log_normal", "cauchy", "uniform"):
        functions[f"{name}_"] = lambda x, name=name: getattr(torch.empty_like(x), f"{name}_")()
    functions["dropout"] = F.dropout

    for dtype in FLOATS:
        torch.manual_seed(0)
        count = 100_003 if dtype == torch.float32 else 10_007
        spread = torch.ldexp(uniform(count, dtype=torch.float64), torch.randint(-20, 12, (count,)))
        x = torch.cat([uniform(count, dtype=dtype), spread.to(dtype)])
        for name, function in functions.items():
            report(f"elementwise {name} {dtype}", lambda f=function, x=x: with_gradients(f, x))


def draws():
    """MKL makes some of these itself, with a logarithm that rounds differently only rarely."""
    for name, dtype in itertools.product(("normal", "exponential", "bernoulli"), FLOATS[:2]):
        x = torch.empty(3_000_000, dtype=dtype)
        report(f"draws {name} {dtype}", getattr(x, f"{name}_"))


def convolutions():
    """oneDNN chooses kernels and blocks by the shape, and by the sizes of the caches."""
    draw = random.Random(1)
    for _ in range(60):
        dims, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 2, 0])
        inputs, outputs = (draw.choice([3, 6, 16, 20, 64, 130, 256, 512]) for _ in range(2))
        size = draw.choice([[200, 3000], [7, 14, 56, 112], [6, 16]][dims - 1])
        kernel, stride = draw.choice([1, 3, 3, 5]), draw.choice([1, 1, 2])
        if groups == 0:
            groups = outputs = inputs
        elif inputs % groups or outputs % groups:
            groups = 1
        while 2 * (size * kernel / stride) ** dims * inputs * outputs / groups > 6e7 and size > 5:
            size = size * 3 // 4
        kind = getattr(nn, f"Conv{draw.choice(['', '', '', 'Transpose'])}{dims}d")
        arguments = (inputs, outputs, kernel, stride, kernel // 2)
        settings = {"groups": groups, "dilation": draw.choice([1, 1, 1, 2])}
        shape = (2, inputs, *[size] * dims)
        yield (lambda k=kind, a=arguments, s=settings: k(*a, **s)), shape


def layers():
    def run(make, shape, dtype, layout=torch.contiguous_format):
        layer = make().to(dtype)
        x = uniform(*shape, dtype=dtype).contiguous(memory_format=layout)
        return with_gradients(layer, x, parameters=layer.parameters())

    for number, (make, shape) in enumerate(convolutions()):
        name = f"layers {number} {make()} on {shape}"
        report(name, lambda m=make, s=shape: run(m, s, torch.float32))
        if len(shape) == 4:
            last = torch.channels_last
            report(f"{name} channels_last", lambda m=make, s=shape, f=last: run(m, s, FLOATS[0], f))

    image, sequence = (4, 16, 23, 23), (3, 70, 64)
    others = [
        (lambda: nn.Linear(1100, 130), (150, 1100)),
        (lambda: nn.Linear(5000, 1), (9, 5000)),
        (lambda: nn.Linear(300, 300), (300,)),
        (lambda: nn.Conv2d(16, 24, 3), image),
        (lambda: nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), sequence),
        (lambda: nn.TransformerEncoderLayer(64, 4, 96, 0, "gelu", batch_first=True), sequence),
        *((lambda kind=kind: kind(64, 48), sequence) for kind in (nn.LSTM, nn.GRU, nn.RNN)),
        *((lambda kind=kind: kind(64), sequence) for kind in (nn.LayerNorm, nn.RMSNorm)),
        *((lambda kind=kind: kind(16), image) for kind in (nn.BatchNorm2d, nn.InstanceNorm2d)),
        *((lambda kind=kind: kind(3), image) for kind in (nn.MaxPool2d, nn.AvgPool2d)),
        *((lambda kind=kind: kind(-1), (9, 5000)) for kind in (nn.Softmax, nn.LogSoftmax)),
        (lambda: nn.GroupNorm(4, 16), image),
        (lambda: nn.AdaptiveAvgPool2d(5), image),
        (lambda: nn.Upsample(scale_factor=1.5, mode="bicubic"), image),
    ]
    for dtype in FLOATS:
        for number, (make, shape) in enumerate(others):
            name = f"layers {type(make()).__name__} {number} {dtype}"
            report(name, lambda m=make, s=shape, d=dtype: run(m, s, d))
        for name in ("sum", "mean", "std", "norm", "logsumexp", "cumsum"):
            reduce = lambda x, name=name: [getattr(x, name)(dim=dim) for dim in (0, 1)]  # noqa: E731
            x = uniform(130, 1500, dtype=dtype)
            report(f"layers {name} {dtype}", lambda f=reduce, x=x: with_gradients(f, x))

    algebra = "cholesky det eig eigh inv matrix_exp pinv qr svd lu_factor"
    large = {name: getattr(torch.linalg, name) for name in algebra.split()}
    large |= {name: getattr(torch.fft, name) for name in ("fft", "rfft2")}
    for (name, function), dtype, size in itertools.product(large.items(), FLOATS[:2], (7, 64, 150)):
        torch.manual_seed(0)
        x = uniform(size, size, dtype=dtype)
        x = x @ x.T / size + torch.eye(size, dtype=dtype)
        report(f"layers {name} of {size} {dtype}", lambda f=function, x=x: f(x))


def optimizers():
    def run(kind, dtype, settings):
        weights = [nn.Parameter(uniform(*shape, dtype=dtype)) for shape in ((67, 129), (33, 8))]
        # Without momentum, fused SGD has a masked load from null, on which QEMU faults.
        momentum = {"momentum": 0.9} if kind in (torch.optim.SGD, torch.optim.RMSprop) else {}
        optimizer = kind(weights, lr=0.01, **settings, **momentum)

        def closure():
            optimizer.zero_grad()
            loss = sum(((weight - 0.3) ** 4).mean() for weight in weights)
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 0.01)
            return loss

        for _ in range(7):
            optimizer.step(closure)
        return weights

    kinds = [getattr(torch.optim, name) for name in sorted(torch.optim.__all__)]
    ways = {"plain": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    for kind, dtype, way in itertools.product(kinds, FLOATS[:3], ways):
        if hasattr(kind, "step") and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam):
            name = f"optimizers {kind.__name__} {way} {dtype}"
            report(name, lambda k=kind, d=dtype, w=way: run(k, d, ways[w]))


def numpy():
    draw = np.random.default_rng(0)
    values = np.ldexp(draw.uniform(-1, 1, 30_011), draw.integers(-6, 6, 30_011))
    functions = {name: f for name, f in sorted(vars(np).items()) if isinstance(f, np.ufunc)}
    for dtype in ("float16", "float32", "float64", "complex128"):
        x = (values + 1j * values[::-1] if "complex" in dtype else values).astype(dtype)
        for name, function in functions.items():
            if function.signature is None:
                arguments = (x, x[::-1].copy())[: function.nin]
                report(f"numpy {name} {dtype}", lambda f=function, a=arguments: f(*a))
        square = x[: 150 * 150].reshape(150, 150)
        # Not argsort: QEMU gets its gather instructions wrong.
        others = {name: getattr(np, name) for name in ("sum", "std", "sort", "cov")}
        others |= {name: getattr(np.linalg, name) for name in ("eigh", "inv", "norm", "qr", "svd")}
        others |= {"matmul": lambda a: (a @ a, a @ a[0]), "fft": np.fft.fft2}
        others |= {"einsum": lambda a: np.einsum("ij,ij", a, a)}
        for name, function in others.items():
            report(f"numpy {name} {dtype}", lambda f=function, a=square: f(a))
    for name in ("normal", "exponential", "gumbel", "lognormal"):
        generator = np.random.default_rng(0)
        report(f"numpy {name}", lambda g=generator, name=name: getattr(g, name)(size=10_000))
    for name in ("atan", "cos", "erf", "exp", "expm1", "log", "log2", "sin", "tan", "tanh"):
        function = getattr(math, name)
        report(f"numpy libm's {name}", lambda f=function: np.array([f(abs(v)) for v in values]))


PARTS = {part.__name__: part for part in (catalogue, elementwise, draws, layers, optimizers, numpy)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
