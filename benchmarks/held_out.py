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
    stand_in_for(*("datasets", "defusedxml", "geopandas", "imblearn", "kagglehub", "langdetect", "polars", "pyclipper"))
    stand_in_for(*("pyfaidx", "pypdfium2", "pyts", "rapidfuzz", "rasterio", "sentencepiece", "shapely"))
    stand_in_for("torch_scatter", "torchao.dtypes.nf4tensor", "validators")
    for subjects in (_time_series, _documents_and_maps, _text_and_proteins, _agents_and_neurons):
        yield from subjects()


def _time_series() -> Iterator[Subject]:
    models: dict[str, dict[str, Any]] = {
        "InceptionTime": {"depth": 6, "blocks": 6},
        "XceptionTime": {"blocks": 4},
        "ResNet": {"blocks": 3},
        "FCN": {"blocks": 3},
        "TCN": {"layers": [16] * 4, "blocks": 4},
        "ResCNN": {},
        "XCM": {"seq_len": 64},
        "OmniScaleCNN": {"seq_len": 64},
        "TransformerModel": {"n_layers": 3, "blocks": 3},
        "TST": {"seq_len": 64, "n_layers": 3, "blocks": 3},
        "gMLP": {"seq_len": 64, "depth": 4, "blocks": 4},
    }
    for name, options in models.items():
        yield made_by(f"tsai.models.{name}:{name}", "c_out", 3, 64, c_in=3, **options)
    for name, shape, depth in (
        ("EEGNet", (1, 60, 151), {}),
        ("TSCeption", (1, 28, 512), {}),
        ("FBCCNN", (4, 9, 9), {}),
        ("DGCNN", (62, 5), {}),
        ("Conformer", (1, 62, 200), {"depth": 4, "blocks": 4}),
        ("ViT", (128, 9, 9), {"depth": 3, "blocks": 3}),
        ("ArjunViT", (32, 128), {"depth": 3, "blocks": 3}),
    ):
        yield made_by(f"torcheeg.models:{name}", "num_classes", *shape, **depth)


def _documents_and_maps() -> Iterator[Subject]:
    for name, blocks in (("resnet18", 8), ("magc_resnet31", None), ("textnet_tiny", None), ("vit_s", 12)):
        yield made_by(f"doctr.models.classification:{name}", "num_classes", 3, 32, 32, blocks=blocks)
    read: dict[str, Any] = {"pretrained_backbone": False, "run": lambda m: m(data(2, 3, 32, 128), ["ab", "c"])["loss"]}
    yield made_by("doctr.models.recognition:vitstr_small", "", blocks=12, **read)
    yield made_by("doctr.models.recognition:crnn_vgg16_bn", "", **read)
    yield made_by("doctr.models.recognition:parseq", "", **read)
    yield made_by("torchgeo.models:FCN", "classes", 3, 16, 16, in_channels=3)
    yield made_by("torchgeo.models:FarSeg", "classes", 3, 64, 64, backbone="resnet18", backbone_pretrained=False)
    bands: dict[str, Any] = {"run": lambda model: model(data(2, 3, 32, 32), [0.6, 0.5, 0.4])}
    yield made_by("torchgeo.models:DOFA", "num_classes", img_size=32, embed_dim=64, depth=3, blocks=3, **bands)
    options: dict[str, Any] = {"model_name": "efficientdet_d0", "pretrained_backbone": False, "image_size": (128, 128)}
    yield made_by("effdet:create_model", "", 3, 128, 128, num_classes=7, **options)


def _text_and_proteins() -> Iterator[Subject]:
    text: dict[str, Any] = {"num_layers": 3, "blocks": 3, "embed_dim": 32, "run": lambda model: model(tokens())}
    heads: dict[str, Any] = {"num_heads": 2, "max_seq_len": 16, "vocab_size": 50, **text}
    yield made_by("torchtune.models.llama2:llama2", "", num_kv_heads=1, **heads)
    yield made_by("torchtune.models.gemma:gemma", "", num_kv_heads=1, head_dim=16, intermediate_dim=48, **heads)
    positions: dict[str, Any] = {"rel_pos_num_buckets": 8, "rel_pos_max_dist": 16, "norm_eps": 1e-6}
    yield made_by("torchtune.models.t5:t5_encoder", "", mlp_dim=48, head_dim=16, **positions, **heads)
    tiles: dict[str, Any] = {**text, "run": lambda model: model(data(2, 1, 1, 3, 32, 32)), "max_num_tiles": 1}
    yield made_by("torchtune.models.clip:clip_vision_encoder", "", tile_size=32, patch_size=8, num_heads=2, **tiles)
    logits: dict[str, Any] = {**text, "run": lambda model: model(4 * tokens())["logits"]}
    yield made_by("esm.model.esm2:ESM2", "", attention_heads=2, **logits)

    def curated(name: str, config: str, **sizes: int) -> Subject:
        def make(_: int) -> Any:
            model, settings = (pkgutil.resolve_name(f"curated_transformers.models:{own}") for own in (name, config))
            return model(settings(hidden_width=32, n_hidden_layers=3, n_pieces=50, dtype=torch.float32, **sizes))

        def run(model: Any) -> Any:
            outputs = model(tokens(), pkgutil.resolve_name("curated_transformers.layers:AttentionMask")(tokens() > 0))
            return getattr(outputs, "logits", outputs.all_outputs[-1])

        return subject(f"curated_transformers {name}", make, run, 3)

    yield curated("BERTEncoder", "BERTConfig", embedding_width=32, n_attention_heads=2)
    yield curated("GPTNeoXCausalLM", "GPTNeoXConfig", n_attention_heads=2, intermediate_width=48)
    yield curated("FalconCausalLM", "FalconConfig", n_query_heads=2)
    genes: dict[str, Any] = {"dim": 384, "depth": 3, "target_length": 2, "output_heads": {"human": 5, "mouse": 3}}
    yield made_by("enformer_pytorch:Enformer.from_hparams", "", 512, 4, **genes)


def _agents_and_neurons() -> Iterator[Subject]:
    yield made_by("torchrl.modules:MLP", "out_features", 8, in_features=8, depth=5, num_cells=16, blocks=5)
    yield made_by("torchrl.modules:ConvNet", "", 3, 16, 16, in_features=3, depth=5, num_cells=16)
    spiking = "spikingjelly.activation_based"
    neuron: dict[str, Any] = {"spiking_neuron": lambda: pkgutil.resolve_name(f"{spiking}.neuron:IFNode")()}
    yield made_by(f"{spiking}.model.sew_resnet:sew_resnet18", "num_classes", 3, 32, 32, blocks=8, cnf="ADD", **neuron)
    yield made_by(f"{spiking}.model.spiking_vgg:spiking_vgg11_bn", "num_classes", 3, 32, 32, **neuron)
