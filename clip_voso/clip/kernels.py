"""Faster fp32 linear layers on x86 CPUs.

torch sends them to MKL, which on AMD processors runs about a fifth slower than the oneDNN that torch also ships.
"""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

AVAILABLE = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return onednn_linear(gradient, ctx.weight.T), None, None


class _Rerouted(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and not args[1].requires_grad:
            return _FrozenLinear.apply(*args)
        return func(*args, **(kwargs or {}))


def fast_linears(x: Tensor) -> AbstractContextManager[Any]:
    """A context in which frozen linear layers take the fastest kernel for activations like `x`."""
    suits = x.device.type == "cpu" and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    return _Rerouted() if AVAILABLE and suits else nullcontext()
