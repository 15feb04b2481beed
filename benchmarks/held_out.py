"""Models of libraries that nobody looked at while the code was written. To keep them a fair test, do not look now.

Each depth is the constructor's argument, or the number of blocks in the architecture's paper.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from model_zoo import Subject, data, tokens
from other_models import made_by, subject


def held_out() -> Iterator[Subject]:
    for subjects in (_language_models, _vision_transformers, _convolutional, _others):
        yield from subjects()


def _language_models() -> Iterator[Subject]:
    sizes: dict[str, Any] = {"num_tokens": 50, "dim": 32, "depth": 3, "blocks": 3, "run": lambda m: m(tokens(16))}
    attention: dict[str, Any] = {"heads": 2, "max_seq_len": 16}
    for path, options in {
        "reformer_pytorch:ReformerLM": {**attention, "bucket_size": 4, "ff_chunks": 1},
        "performer_pytorch:PerformerLM": attention,
        "sinkhorn_transformer:SinkhornTransformerLM": {**attention, "bucket_size": 4},
        "linear_attention_transformer:LinearAttentionTransformerLM": attention,
        "fast_transformer_pytorch:FastTransformer": attention,
        "h_transformer_1d:HTransformer1D": {**attention, "block_size": 4},
        "local_attention:LocalTransformer": {**attention, "local_attn_window_size": 4},
        "minGRU_pytorch.minLM:minLM": {},
    }.items():
        yield made_by(path, "", **sizes, **options)
    yield made_by("nystrom_attention:Nystromformer", "", 16, 32, blocks=3, dim=32, depth=3, num_landmarks=4)


def _vision_transformers() -> Iterator[Subject]:
    image, small = (3, 32, 32), dict[str, Any](image_size=32, blocks=3)
    widths: dict[str, Any] = {"dim": 32, "ff_dim": 48, "num_heads": 2}
    yield made_by("pytorch_pretrained_vit:ViT", "num_classes", *image, num_layers=3, patches=8, **widths, **small)
    small |= {"patch_size": 8, "depth": 3}
    yield made_by("res_mlp_pytorch:ResMLP", "num_classes", *image, dim=32, **small)
    yield made_by("timesformer_pytorch:TimeSformer", "num_classes", 2, *image, dim=32, num_frames=2, **small)
    yield made_by(
        "transformer_in_transformer:TNT", "num_classes", *image, patch_dim=32, pixel_dim=12, pixel_size=4, **small
    )
    yield made_by("segformer_pytorch:Segformer", "num_classes", 3, 64, 64, blocks=8, num_layers=2)
    yield made_by("uformer_pytorch:Uformer", "output_channels", *image, dim=8, stages=2, window_size=4, heads=2)


def _convolutional() -> Iterator[Subject]:
    image = (3, 224, 224)
    depths = {"resnet18": 8, "rexnet1_0x": 16, "darknet53": 23, "convnext_atto": 12, "sknet50": 16}
    for name, depth in {**depths, "res2net50_26w_4s": 16, "repvgg_a0": None, "mobileone_s0": None}.items():
        yield made_by(f"holocron.models:{name}", "num_classes", *image, blocks=depth)
    yield made_by("holocron.models.segmentation:unet", "num_classes", 3, 64, 64)
    for path, name, depth in (
        ("resnet_pytorch:ResNet", "resnet34", 16),
        ("densenet_pytorch:DenseNet", "densenet121", 58),
        ("googlenet_pytorch:GoogLeNet", "googlenet", 9),
        ("vgg_pytorch:VGG", "vgg11", None),
    ):
        yield made_by(f"{path}.from_name", "", *image, blocks=depth, model_name=name)
    for name, depth in {"edsr_baseline": 16, "ninasr_b0": 10, "rdn": 16, "vdsr": None}.items():
        yield made_by(f"torchsr.models:{name}", "", 3, 16, 16, blocks=depth, scale=2)
    yield made_by("torchxrayvision.models:DenseNet", "num_classes", 1, 224, 224, blocks=58)
    for dimensions in (2, 3):
        sizes: dict[str, Any] = {"num_encoding_blocks": 3, "out_channels_first_layer": 8, "padding": True}
        yield made_by(f"unet:UNet{dimensions}D", "out_classes", 1, *[16] * dimensions, blocks=5, **sizes)


def _others() -> Iterator[Subject]:
    # torchaudio's compiled part is built for another torch, and these models do not use it.
    sys.modules.setdefault("torchaudio._extension", mock.MagicMock(_IS_TORCHAUDIO_EXT_AVAILABLE=False))
    yield made_by("siren_pytorch:SirenNet", "dim_out", 2, blocks=4, dim_in=2, dim_hidden=16, num_layers=4)
    yield made_by(
        "nflows.nn.nets:ResidualNet", "out_features", 5, blocks=3, in_features=5, hidden_features=16, num_blocks=3
    )
    yield made_by(
        "nflows.nn.nets:ConvResidualNet",
        "out_channels",
        3,
        8,
        8,
        blocks=3,
        in_channels=3,
        hidden_channels=8,
        num_blocks=3,
    )
    yield made_by(
        "vocos.models:VocosBackbone", "", 5, 16, blocks=3, input_channels=5, dim=16, intermediate_dim=24, num_layers=3
    )
    yield made_by("vocos.models:VocosResNetBackbone", "", 5, 16, blocks=3, input_channels=5, dim=16, num_blocks=3)
    yield made_by("demucs.demucs:Demucs", "", 2, 4000, blocks=6, sources=["a", "b"], channels=8, depth=3)
    for name in ("Encoder", "Decoder"):

        def make(n: int, name: str = name) -> Any:
            sizes = {"layers": 3, "embed_dim": 32, "ffn_embed_dim": 48, "attention_heads": 2}
            options = {f"{name.lower()}_{key}": size for key, size in sizes.items()}
            config = pkgutil.resolve_name(f"torchscale.architecture.config:{name}Config")(vocab_size=n, **options)
            return pkgutil.resolve_name(f"torchscale.architecture.{name.lower()}:{name}")(config)

        def run(model: Any) -> Any:
            outputs = model(tokens(), token_embeddings=data(2, 16, 32))
            return outputs["encoder_out"] if isinstance(outputs, dict) else outputs[0]

        yield subject(f"torchscale.{name}", make, run, 3)
