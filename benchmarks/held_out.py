"""Models of libraries that nobody looked at while the code was written. To keep them a fair test, do not look now.

Each depth is the constructor's argument, or the number of blocks in the architecture's paper.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from typing import Any

import torch
from model_zoo import Subject, data, tokens
from other_models import made_by, stand_in_for, subject, without_compiled_audio


def held_out() -> Iterator[Subject]:
    without_compiled_audio()
    stand_in_for("ai4ts", "benchpots", "cleanfid", "clip", "datasets", "dctorch", "fastparquet", "gensim", "imageio")
    stand_in_for("imutils", "jsonmerge", "librosa", "lmdb", "mmpretrain.models.multimodal", "modelindex", "pygrinder")
    stand_in_for("seaborn", "sentence_transformers", "skimage", "spacy", "torch.utils.tensorboard", "torchdiffeq")
    stand_in_for("torchsde", "torchvision.transforms.functional_tensor", "tsdb", "wandb")
    for subjects in (_restoration, _classifiers, _tables, _sequences, _several_modalities, _generators):
        yield from subjects()


def _restoration() -> Iterator[Subject]:
    models: dict[str, dict[str, Any]] = {
        "rrdbnet_arch:RRDBNet": {"num_block": 3, "blocks": 3},
        "srresnet_arch:MSRResNet": {"num_block": 4, "blocks": 4},
        "rcan_arch:RCAN": {"num_group": 2, "num_block": 3, "blocks": 6},
        "srvgg_arch:SRVGGNetCompact": {"num_conv": 4},
        "ecbsr_arch:ECBSR": {"num_block": 4, "num_channel": 8, "with_idt": True, "act_type": "relu", "scale": 2},
    }
    for path, options in models.items():
        yield made_by(f"basicsr.archs.{path}", "", 3, 16, 16, num_in_ch=3, num_out_ch=3, **options)
    yield made_by(
        "basicsr.archs.ridnet_arch:RIDNet", "", 3, 16, 16, in_channels=3, mid_channels=16, out_channels=3, blocks=4
    )
    windows: dict[str, Any] = {"img_size": 16, "window_size": 4, "embed_dim": 12, "num_heads": (2, 2)}
    yield made_by("basicsr.archs.swinir_arch:SwinIR", "", 3, 16, 16, depths=(3, 3), blocks=6, **windows)
    yield made_by("basicsr.archs.discriminator_arch:UNetDiscriminatorSN", "", 3, 32, 32, num_in_ch=3)


def _classifiers() -> Iterator[Subject]:
    def classifier(kind: str, width: int, blocks: int | None, **options: Any) -> Subject:
        def make(n: int) -> Any:
            head = {"type": "LinearClsHead", "num_classes": n, "in_channels": width}
            parts = {"backbone": {"type": kind, **options}, "neck": {"type": "GlobalAveragePooling"}, "head": head}
            return pkgutil.resolve_name("mmpretrain.models:ImageClassifier")(**parts)

        return subject(f"mmpretrain {kind}", make, lambda model: model(data(2, 3, 64, 64)), blocks)

    yield classifier("VAN", 256, 13, arch="tiny")
    yield classifier("RIFormer", 512, 12, arch="s12")
    yield classifier("CSPResNet", 1024, 13, depth=50)
    yield classifier("RegNet", 384, 22, arch="regnetx_400mf")
    yield classifier("ShuffleNetV1", 960, 16)
    yield classifier("RepVGG", 1280, 21, arch="A0")
    yield classifier("Res2Net", 2048, 16, depth=50)
    yield made_by("mmpretrain.models:HorNet", "", 3, 64, 64, arch="tiny", blocks=25)
    yield made_by("mmpretrain.models:DaViT", "", 3, 224, 224, arch="tiny", blocks=6)
    yield made_by("torchxrayvision.models:DenseNet", "num_classes", 1, 224, 224, block_config=(2, 3, 4, 2), blocks=11)
    yield made_by("torchxrayvision.autoencoders:ResNetAE50", "", 1, 224, 224)


def _tables() -> Iterator[Subject]:
    def rows(model: Any) -> Any:
        return model(torch.cat([tokens(2), data(2, 2)], 1))

    columns: dict[str, Any] = {
        "column_idx": dict(zip("abcd", range(4))),
        "continuous_cols": ["c", "d"],
        "run": rows,
    }
    models: dict[str, dict[str, Any]] = {
        "TabMlp": {"mlp_hidden_dims": [16] * 4},
        "TabResnet": {"blocks_dims": [16] * 4, "mlp_hidden_dims": [7], "blocks": 3},
        "SAINT": {"n_blocks": 3, "mlp_hidden_dims": [7], "blocks": 3},
        "TabFastFormer": {"n_blocks": 3, "mlp_hidden_dims": [7], "blocks": 3},
        "SelfAttentionMLP": {"n_blocks": 3, "blocks": 3},
    }
    for name, options in models.items():
        tables = [(key, 5, 8) if name in ("TabMlp", "TabResnet") else (key, 5) for key in "ab"]
        yield made_by(f"pytorch_widedeep.models:{name}", "", cat_embed_input=tables, **columns, **options)
    yield made_by("torch_frame.nn:FTTransformerConvs", "", 4, 16, channels=16, num_layers=4, blocks=4)
    yield made_by("e3nn.nn:FullyConnectedNet", "", 8, hs=[8, 16, 16, 16, 16, 3], act=torch.tanh, blocks=4)


def _sequences() -> Iterator[Subject]:
    sizes = {"d_model": 16, "d_ffn": 24}
    heads: dict[str, Any] = {"n_heads": 2, "d_k": 8, "d_v": 8, "dropout": 0, "attn_dropout": 0, **sizes}
    yield made_by("pypots.nn.modules.transformer:TransformerEncoder", "", 8, 16, n_layers=3, blocks=3, **heads)
    periods: dict[str, Any] = {"n_steps": 16, "n_pred_steps": 0, "top_k": 2, "n_kernels": 2, **sizes}
    yield made_by("pypots.nn.modules.timesnet:BackboneTimesNet", "", 16, 16, n_layers=3, blocks=3, **periods)
    for name, options in (("with MLPs", {"act_fn": "gelu"}), ("with attention alone", {"attn_only": True})):

        def make(n: int, options: Any = options) -> Any:
            config = {"n_layers": 3, "d_model": 16, "d_head": 8, "n_ctx": 16, "d_vocab": 50, "d_vocab_out": n}
            return pkgutil.resolve_name("transformer_lens:HookedTransformer")({**config, **options})

        yield subject(f"transformer_lens {name}", make, lambda model: model(tokens()), 3)
    yield made_by("bs_roformer:BSRoformer", "", 4096, dim=16, depth=2)


def _several_modalities() -> Iterator[Subject]:
    models = "torchmultimodal.models"
    text: dict[str, Any] = {"context_length": 16, "vocab_size": 50, "width": 32, "run": lambda model: model(tokens())}
    yield made_by(f"{models}.clip.text_encoder:CLIPTextEncoder", "embedding_dim", layers=3, blocks=3, **text)
    image: dict[str, Any] = {"width": 32, "heads": 2, "layers": (1, 2, 3, 2), "input_resolution": 64, "blocks": 8}
    yield made_by(f"{models}.clip.image_encoder:ResNetForCLIP", "output_dim", 3, 64, 64, **image)
    patches: dict[str, Any] = {"image_size": 32, "patch_size": 8, "blocks": 3}
    vit = f"{models}.clip.image_encoder:CLIPViTEncoder"
    yield made_by(vit, "embedding_dim", 3, 32, 32, width=32, heads=2, layers=3, **patches)
    pooled: dict[str, Any] = {"hidden_size": 48, "run": lambda model: model(data(2, 3, 32, 32)).pooler_output}
    yield made_by(f"{models}.flava.image_encoder:flava_image_encoder", "", num_hidden_layers=3, **pooled, **patches)
    clip: dict[str, Any] = {"run": lambda m: [m(data(2, 3, 2, 32, 32), kind) for kind in ("image", "video", "rgbd")]}
    yield made_by(f"{models}.omnivore:omnivore_swin_t", "", blocks=12, **clip)


def _generators() -> Iterator[Subject]:
    noisy: dict[str, Any] = {"run": lambda model: model(data(2, 3, 16, 16), torch.ones(2))}
    levels: dict[str, Any] = {"depths": [2, 2], "channels": [32, 64], "self_attn_depths": [False, True]}
    yield made_by("k_diffusion.models:ImageDenoiserModelV1", "", c_in=3, feats_in=16, **levels, **noisy)
    tokens_of: dict[str, Any] = {"n_layers": 3, "d_model": 64, "d_ff": 96, "in_features": 3, "patch_size": (4, 4)}
    yield made_by("k_diffusion.models:ImageTransformerDenoiserModelV1", "out_features", **tokens_of, **noisy)

    def coder(name: str, *shape: int) -> Subject:
        def make(_: int) -> Any:
            config = pkgutil.resolve_name("pythae.models:VAEConfig")(input_dim=(1, 28, 28), latent_dim=6)
            return pkgutil.resolve_name(f"pythae.models.nn.benchmarks.mnist:{name}")(config)

        return subject(f"pythae {name}", make, lambda model: model(data(2, *shape)))

    for name in ("Encoder_Conv_VAE_MNIST", "Encoder_ResNet_VAE_MNIST"):
        yield coder(name, 1, 28, 28)
    for name in ("Decoder_ResNet_AE_MNIST", "Decoder_Conv_AE_MNIST"):
        yield coder(name, 6)
