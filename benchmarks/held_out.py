"""Models of libraries that nobody looked at while the code was written. To keep them a fair test, do not look now.

Each depth is the constructor's argument, or the number of blocks in the architecture's paper.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from model_zoo import Subject, data
from other_models import made_by, subject, without_compiled_audio, without_other_packages


def held_out() -> Iterator[Subject]:
    without_compiled_audio()
    without_other_packages()
    for subjects in (_imaging, _forecasts, _agents, _segmenters, _ensembles, _equations, _vocoders):
        yield from subjects()


def _imaging() -> Iterator[Subject]:
    models, image = "deepinv.models", (3, 64, 64)
    yield made_by(f"{models}:DnCNN", "", *image, depth=8, nf=8, pretrained=None)
    yield made_by(f"{models}:UNet", "out_channels", *image, in_channels=3, residual=False, scales=3)
    sizes: dict[str, Any] = {"dim": 8, "num_blocks": (1, 2, 2, 3), "num_refinement_blocks": 2, "blocks": 15}
    yield made_by(f"{models}:Restormer", "", *image, pretrained=None, **sizes)
    for name in ("PatchGANDiscriminator", "DCGANDiscriminator"):
        yield made_by(f"{models}:{name}", "", *image)
    yield made_by(f"{models}:ESRGANDiscriminator", "", *image, img_size=image)
    yield made_by(f"{models}:DCGANGenerator", "nc", 100, 1, 1)
    yield made_by(f"{models}:ICNN", "", num_layers=4, num_filters=8, run=lambda model: model(data(1, *image)))
    yield made_by("careamics.models.unet:UNet", "num_classes", 1, 32, 32, conv_dims=2, num_channels_init=8)


def _forecasts() -> Iterator[Subject]:
    def run(*shape: int) -> Any:
        return lambda model: model(data(2, *shape), torch.ones(2, *shape))[0]

    models, lengths = "gluonts.torch.model", {"prediction_length": 4, "context_length": 16}
    stack: dict[str, Any] = {"d_model": 16, "nhead": 2, "dim_feedforward": 24, "num_encoder_layers": 3, "blocks": 3}
    stack |= {"dropout": 0.0, "activation": "relu", "norm_first": False, "scaling": "mean", **lengths}
    patches: dict[str, Any] = {"patch_len": 4, "stride": 4, "padding_patch": "end", "num_feat_dynamic_real": 0}
    yield made_by(f"{models}.patch_tst:PatchTSTModel", "", run=run(16), **patches, **stack)
    yield made_by(f"{models}.i_transformer:ITransformerModel", "", run=run(16, 3), **stack)
    yield made_by(f"{models}.lag_tst:LagTSTModel", "", run=run(18), freq="D", lags_seq=[1, 2], **stack)
    layers: dict[str, Any] = {"hidden_dimensions": [8] * 5, "blocks": 5, "run": lambda m: m(data(2, 16))[0], **lengths}
    yield made_by(f"{models}.simple_feedforward:SimpleFeedForwardModel", "", **layers)


def _agents() -> Iterator[Subject]:
    nets = "tianshou.utils.net.common"
    layers: dict[str, Any] = {"hidden_sizes": [16] * 4, "blocks": 4}
    yield made_by(f"{nets}:MLP", "output_dim", 8, input_dim=8, **layers)
    yield made_by(f"{nets}:Net", "action_shape", 8, state_shape=8, **layers)
    duel = ({"hidden_sizes": [16]}, {"hidden_sizes": [16]})
    sizes: dict[str, Any] = {"state_shape": 8, "action_shape": 3, "hidden_sizes": [16] * 2}
    yield f"{nets}:Net dueling", made_by(f"{nets}:Net", "", 8, dueling_param=duel, softmax=True, **sizes)[1]
    yield made_by(f"{nets}:Recurrent", "action_shape", state_shape=8, layer_num=2, run=lambda m: m(data(2, 4, 8))[0])


def _segmenters() -> Iterator[Subject]:
    def segmenter(kind: str, width: int, blocks: int | None, **options: Any) -> Subject:
        def make(n: int) -> Any:
            head = {"type": "FCNHead", "num_classes": n, "in_channels": width, "channels": 8, "num_convs": 1}
            head["concat_input"] = False
            parts = {"backbone": {"type": kind, **options}, "decode_head": head}
            pkgutil.resolve_name("mmseg.utils:register_all_modules")()
            return pkgutil.resolve_name("mmseg.models:EncoderDecoder")(**parts)

        return subject(f"mmseg {kind}", make, lambda model: model(data(2, 3, 64, 64)), blocks)

    yield segmenter("MixVisionTransformer", 64, 9, embed_dims=8, num_layers=[2, 2, 3, 2])
    yield segmenter("MSCAN", 32, 9, embed_dims=[8, 16, 24, 32], depths=[2, 2, 3, 2], norm_cfg={"type": "BN"})
    yield segmenter("ResNetV1c", 512, 8, depth=18)
    yield segmenter("CGNet", 256, 8, num_blocks=(3, 5))
    yield segmenter("MobileNetV2", 320, 17)
    yield segmenter("VisionTransformer", 24, 3, img_size=64, embed_dims=24, num_layers=3)
    yield segmenter("SwinTransformer", 192, 9, embed_dims=24, depths=(2, 2, 3, 2))
    yield segmenter("ERFNet", 16, None)
    yield segmenter("FastSCNN", 128, None)
    yield segmenter("UNet", 8, None, base_channels=8)
    yield segmenter("PCPVT", 32, 9, embed_dims=[8, 16, 24, 32], depths=[2, 2, 3, 2])


def _ensembles() -> Iterator[Subject]:
    models, image = "torch_uncertainty.models.classification", (3, 32, 32)
    yield made_by(f"{models}:resnet", "num_classes", *image, in_channels=3, arch=20, blocks=9)
    several: dict[str, Any] = {"in_channels": 3, "arch": 18, "num_estimators": 2, "blocks": 8}
    yield made_by(f"{models}:packed_resnet", "num_classes", *image, alpha=2, gamma=1, **several)
    yield made_by(f"{models}:batched_resnet", "", *image, num_classes=7, **several)
    yield made_by(f"{models}:wideresnet28x10", "num_classes", *image, in_channels=3, blocks=12)
    yield made_by(f"{models}:lenet", "num_classes", 1, 28, 28, in_channels=1)
    yield made_by(f"{models}:inception_time", "num_classes", 3, 64, in_channels=3, num_blocks=6, blocks=6)


def _equations() -> Iterator[Subject]:
    layers: dict[str, Any] = {"input_dimensions": 3, "n_layers": 5}
    yield made_by("pina.model:FeedForward", "output_dimensions", 3, blocks=5, **layers)
    yield made_by("pina.model:ResidualFeedForward", "output_dimensions", 3, **layers)

    def operator(n: int) -> Any:
        ends = {"lifting_net": torch.nn.Linear(3, 8), "projecting_net": torch.nn.Linear(8, n)}
        return pkgutil.resolve_name("pina.model:FNO")(**ends, n_modes=4, dimensions=1, inner_size=8, n_layers=4)

    yield subject("pina FNO", operator, lambda model: model(data(2, 16, 3)), 4)
    yield made_by("pina.model.block:ResidualBlock", "", 4, input_dim=4, output_dim=4, hidden_dim=8, spectral_norm=True)


def _vocoders() -> Iterator[Subject]:
    def make(name: str, _: int, **options: Any) -> Any:
        sizes = {"num_mels": 8, "upsample_rates": [2, 2, 2], "upsample_kernel_sizes": [4, 4, 4]}
        blocks = {"resblock": "1", "resblock_kernel_sizes": [3, 5], "resblock_dilation_sizes": [[1, 3, 5]] * 2}
        others = {"upsample_initial_channel": 32, "activation": "snakebeta", "snake_logscale": True}
        others |= {"discriminator_channel_mult": 1, "mpd_reshapes": [2, 3], "use_spectral_norm": False}
        config = pkgutil.resolve_name("bigvgan.env:AttrDict")({**sizes, **blocks, **others})
        return pkgutil.resolve_name(name)(config, **options)

    yield subject("bigvgan generator", partial(make, "bigvgan:BigVGAN"), lambda model: model(data(2, 8, 16)))
    for name, options in (("plain", {}), ("spectral", {"use_spectral_norm": True})):
        judge = partial(make, "bigvgan.discriminators:DiscriminatorP", period=2, **options)
        yield subject(f"bigvgan discriminator, {name}", judge, lambda model: model(data(2, 1, 512))[0], 5)
