"""LoRA as a user adds it to TorchTitan 0.2.2: a converter that wraps some linear layers."""

from dataclasses import replace

import probe
from torch import nn
from torchtitan.models import llama3, qwen3
from torchtitan.protocols.model_converter import register_model_converter


class WithLoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)

    @property
    def weight(self):
        """The model initializes this."""
        nn.init.normal_(self.down.weight, std=0.2)
        nn.init.normal_(self.up.weight, std=0.2)
        return self.base.weight

    def forward(self, inputs):
        return self.base(inputs) + 2 * self.up(self.down(inputs))


class Converter:
    def __init__(self, job_config, parallel_dims):
        pass

    def convert(self, model):
        for layer in model.layers.values():
            layer.attention.wq = WithLoRA(layer.attention.wq)
            layer.feed_forward.w2 = WithLoRA(layer.feed_forward.w2)

    def post_optimizer_hook(self, model):
        pass


def hooked(model_class):
    class Hooked(model_class):
        def init_weights(self, *args, **named):
            super().init_weights(*args, **named)
            if not hasattr(self, "is_hooked"):
                self.is_hooked = True
                probe.hook_layers(self)

    return Hooked


register_model_converter(Converter, "own_lora")
SIZE = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 256}
LLAMA = llama3.TransformerModelArgs(**SIZE, multiple_of=32, rope_theta=500)
LLAMA.rope_scaling_args = replace(LLAMA.rope_scaling_args, original_max_position_embeddings=16)
QWEN = qwen3.Qwen3ModelArgs(**SIZE, head_dim=16, hidden_dim=48, enable_weight_tying=True)
probe.register(
    "lora_llama",
    llama3.get_train_spec(),
    model_cls=hooked(llama3.Transformer),
    model_args={"tiny": LLAMA},
)
probe.register(
    "tied_qwen",
    qwen3.get_train_spec(),
    model_cls=hooked(qwen3.Qwen3Model),
    model_args={"tiny": QWEN},
)
