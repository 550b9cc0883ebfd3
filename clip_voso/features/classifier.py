"""A user's own torch classifier, as an encoder."""

from typing import Any

import torch
from torch import Tensor, nn

from clip_voso.base.errors import VosoError
from clip_voso.base.files import tensor_fingerprint
from clip_voso.base.runtime import Runtime
from clip_voso.data.images import Preprocess
from clip_voso.features.encoder import Encoded, Encoder, Head


class ClassifierEncoder(Encoder):
    """Features are what enters the model's last linear layer. Patches are what `feature_map` puts out."""

    def __init__(
        self, model: nn.Module, preprocess: Preprocess, runtime: Runtime, feature_map: nn.Module | None
    ) -> None:
        super().__init__(preprocess, runtime)
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        if not linears:
            raise VosoError("the model has no nn.Linear layer to serve as its head")
        self.model, self.last, self.feature_map = model.eval(), linears[-1], feature_map
        self.has_patches = feature_map is not None
        self._weights = tensor_fingerprint(model.state_dict())
        self.to(runtime.device)
        probe = torch.randn(2, 3, *preprocess.size, generator=torch.Generator().manual_seed(0)).to(runtime.device)
        with torch.no_grad():
            if not torch.allclose(self.head(self(probe).features), model(probe), atol=1e-3, rtol=1e-2):
                raise VosoError("the model's output must be the logits of its last nn.Linear layer")

    @property
    def head(self) -> Head:
        weight, bias = self.last.weight.detach(), self.last.bias
        return Head(weight, weight.new_zeros(len(weight)) if bias is None else bias.detach())

    def describe(self) -> dict[str, Any]:
        return {"kind": "classifier", "weights": self._weights}

    def forward(self, images: Tensor, patches: bool = False) -> Encoded:
        seen: dict[str, Tensor] = {}
        with (
            self.last.register_forward_pre_hook(lambda _, inputs: seen.update(features=inputs[0])),
            (self.feature_map or self.last).register_forward_hook(lambda _, __, output: seen.update(map=output)),
        ):
            self.model(images)
        return Encoded(seen["features"].float(), seen["map"].flatten(2).mT.float() if patches else None)
