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
    # Only training and downloads use these.
    for name in ("torch.utils.tensorboard", "gdown"):
        sys.modules.setdefault(name, mock.MagicMock())
    for subjects in (_language_models, _images, _others):
        yield from subjects()


def _language_models() -> Iterator[Subject]:
    def logits(model: Any) -> Any:
        outputs = model(tokens(16))
        return outputs[0] if isinstance(outputs, tuple) else outputs

    sizes: dict[str, Any] = {"num_tokens": 50, "dim": 32, "depth": 3, "blocks": 3, "run": logits}
    models: dict[str, dict[str, Any]] = {
        "palm_pytorch:PaLM": {},
        "mega_pytorch:Mega": {},
        "gated_state_spaces_pytorch:GatedStateSpacesLM": {},
        "flash_pytorch:FLASHTransformer": {"group_size": 8},
        "recurrent_memory_transformer_pytorch:RecurrentMemoryTransformer": {"num_memory_tokens": 2, "seq_len": 16},
        "memory_efficient_attention_pytorch.transformer:Transformer": {"max_seq_len": 16},
        "feedback_transformer_pytorch:FeedbackTransformer": {"mem_len": 4},
        "metaformer_gpt:MetaformerGPT": {},
        "perceiver_ar_pytorch:PerceiverAR": {"max_seq_len": 16, "cross_attn_seq_len": 8, "blocks": 4},
    }
    for path, options in models.items():
        yield made_by(path, "", **{**sizes, **options})
    for name in ("pythia-14m", "Llama-2-7b-hf", "phi-2", "gemma-2-2b", "Mixtral-8x7B-v0.1"):

        def make(n: int, name: str = name) -> Any:
            small = {"n_layer": 3, "n_embd": 64, "n_head": 2, "n_query_groups": 2, "head_size": 32, "block_size": 16}
            config = pkgutil.resolve_name("litgpt.config:Config").from_name(
                name, **small, intermediate_size=48, padded_vocab_size=50
            )
            return pkgutil.resolve_name("litgpt.model:GPT")(config)

        yield subject(f"litgpt {name}", make, logits, 3)

    def xlstm(n: int) -> Any:
        import xlstm as x

        blocks = {"mlstm_block": x.mLSTMBlockConfig(), "num_blocks": 3}
        return x.xLSTMLMModel(x.xLSTMLMModelConfig(**blocks, context_length=16, embedding_dim=32, vocab_size=50))

    yield subject("xlstm.xLSTMLMModel", xlstm, logits, 3)


def _images() -> Iterator[Subject]:
    image = (3, 224, 224)
    depths = {"resnet18": 8, "se_resnet50": 16, "densenet121": 58, "mobilenetv2_x1_0": 17, "shufflenet_v2_x0_5": 16}
    depths |= {"squeezenet1_1": 8, "osnet_x0_25": 6, "mlfn": 16, "shufflenet": 16, "resnet50_ibn_a": 16}
    for name, depth in {**depths, "inceptionv4": None, "mudeep": None}.items():
        path = "torchreid.reid.models:build_model"
        yield made_by(path, "num_classes", 3, 256, 128, blocks=depth, name=name, pretrained=False, use_gpu=False)
    path = "efficientnet_lite_pytorch:EfficientNet.from_name"
    yield made_by(path, "num_classes", *image, blocks=16, model_name="efficientnet-lite0")
    yield made_by("alexnet_pytorch:AlexNet.from_name", "", *image, model_name="alexnet")
    yield made_by("cnn_finetune:make_model", "num_classes", *image, blocks=16, model_name="resnet34", pretrained=False)
    yield made_by("facexlib.recognition.arcface_arch:Backbone", "", 3, 112, 112, blocks=24, num_layers=50, drop_ratio=0)
    yield made_by("facexlib.parsing.parsenet:ParseNet", "", 3, 128, 128, blocks=7, res_depth=3, base_ch=8)
    yield made_by("facexlib.parsing.bisenet:BiSeNet", "num_class", 3, 64, 64)
    yield made_by("x_unet:XUnet", "", 3, 32, 32, dim=16)


def _others() -> Iterator[Subject]:
    yield made_by("zuko.nn:MLP", "out_features", 5, blocks=4, in_features=5, hidden_features=(8, 8, 8, 8))
    sizes: dict[str, Any] = {"in_features": 5, "hidden_features": 16, "num_blocks": 3}
    yield made_by("normflows.nets:ResidualNet", "out_features", 5, blocks=3, **sizes)
    yield made_by("normflows.nets:MLP", "", 5, blocks=4, layers=[5, 8, 8, 8, 8, 3])
    yield made_by("normflows.nets:ConvNet2d", "", 3, 8, 8, blocks=4, channels=[3, 8, 8, 8, 8, 2], kernel_size=[3] * 5)
    yield made_by("tabm:TabM.make", "d_out", 5, blocks=4, n_num_features=5, n_blocks=4, d_block=16, k=4)
    yield made_by("tabm:MLPBackbone", "", 5, d_in=5, n_blocks=5, d_block=16, dropout=0.0)
    fno: dict[str, Any] = {"n_modes": (4, 4), "in_channels": 1, "hidden_channels": 8, "n_layers": 3}
    yield made_by("neuralop.models:FNO", "out_channels", 1, 16, 16, blocks=3, **fno)
    rates: dict[str, Any] = {"encoder_rates": [2, 2], "decoder_rates": [2, 2], "attn_window_size": None}
    yield made_by("snac:SNAC", "", 1, 256, encoder_dim=8, decoder_dim=32, vq_strides=[2, 1], **rates)
