"""Models of libraries that nobody looked at while the code was written. To keep them a fair test, do not look now.

Each depth is the constructor's argument, or the number of blocks in the architecture's paper.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from model_zoo import Subject, data, tokens
from other_models import made_by, subject, without_compiled_audio


def held_out() -> Iterator[Subject]:
    without_compiled_audio()
    for subjects in (_language_models, _speech, _images, _recommenders):
        yield from subjects()


def _language_models() -> Iterator[Subject]:
    def logits(model: Any) -> Any:
        outputs = model(tokens(16))
        return outputs[0] if isinstance(outputs, tuple) else outputs

    models: dict[str, dict[str, Any]] = {
        "routing_transformer:RoutingTransformerLM": {"dim": 32, "max_seq_len": 16, "window_size": 8},
        "memory_transformer_xl:MemoryTransformerXL": {"dim": 32, "seq_len": 16, "lmem_len": 16},
        "gateloop_transformer:Transformer": {"dim": 32},
        "infini_transformer_pytorch:InfiniTransformer": {"dim": 32},
        "linformer_pytorch:LinformerLM": {"input_size": 16, "channels": 32, "dim_k": 8},
    }
    for path, options in models.items():
        yield made_by(path, "", num_tokens=50, depth=3, blocks=3, run=logits, **options)

    series: dict[str, Any] = {"num_variates": 5, "lookback_len": 16, "dim": 32, "depth": 3, "blocks": 3}
    yield made_by("iTransformer:iTransformer", "pred_length", 16, 5, **series)
    yield made_by("iTransformer:iTransformer2D", "pred_length", 16, 5, num_time_tokens=4, **series)
    yield made_by("iTransformer:iTransformerFFT", "pred_length", 16, 5, **series)


def _speech() -> Iterator[Subject]:
    stack: dict[str, Any] = {"num_layers": 3, "blocks": 3, "d_model": 32, "nhead": 2}
    models: dict[str, dict[str, Any]] = {
        "ECAPA_TDNN:ECAPA_TDNN": {"input_size": 32},
        "Xvector:Xvector": {"in_channels": 32, "blocks": 5},
        "ResNet:ResNet": {"input_size": 32},
        "ContextNet:ContextNet": {"input_shape": [2, 40, 32]},
        "Cnn14:Cnn14": {"mel_bins": 32, "emb_dim": 2048, "blocks": 6},
        "ESPnetVGG:ESPnetVGG": {"input_shape": [2, 40, 32]},
        "convolution:ConvolutionFrontEnd": {"input_shape": [2, 40, 32]},
        "CRDNN:CRDNN": {"input_size": 32},
        "VanillaNN:VanillaNN": {"input_shape": [2, 40, 32], "dnn_blocks": 5, "blocks": 5},
        "transformer.Transformer:TransformerEncoder": {"d_ffn": 48, **stack},
        "transformer.Conformer:ConformerEncoder": {"d_ffn": 48, "attention_type": "regularMHA", **stack},
        "transformer.Branchformer:BranchformerEncoder": {"attention_type": "regularMHA", **stack},
    }
    for path, options in models.items():
        yield made_by(f"speechbrain.lobes.models.{path}", "", 40, 32, **options)
    masks: dict[str, Any] = {"N": 32, "B": 16, "H": 16, "P": 3, "X": 3, "R": 2, "C": 2, "blocks": 6}
    yield made_by("speechbrain.lobes.models.conv_tasnet:MaskNet", "", 32, 32, **masks)
    text: dict[str, Any] = {"run": lambda model: model(tokens())}
    name = "speechbrain.lobes.models.transformer.TransformerLM:TransformerLM"
    yield made_by(name, "", vocab=50, d_model=32, nhead=2, num_encoder_layers=3, blocks=3, **text)
    yield made_by("speechbrain.lobes.models.RNNLM:RNNLM", "", output_neurons=50, **text)


def _images() -> Iterator[Subject]:
    for name, blocks in (("xresnet18", 8), ("xresnet50", 16), ("xse_resnext18", 8), ("xresnet34_deep", 18)):
        yield made_by(f"fastai.vision.models.xresnet:{name}", "n_out", 3, 64, 64, blocks=blocks, pretrained=False)
    stack: dict[str, Any] = {"dim": 16, "fmap_size": 8, "dim_out": 32, "num_layers": 3, "blocks": 3}
    yield made_by("bottleneck_transformer_pytorch:BottleStack", "", 16, 8, 8, **stack)
    yield made_by("resnet_pytorch:ResNet.from_name", "", 3, 64, 64, blocks=8, model_name="resnet18")
    yield made_by("labml_nn.unet:UNet", "out_channels", 3, 64, 64, in_channels=3)
    yield made_by("labml_nn.resnet:ResNetBase", "", 3, 32, 32, blocks=6, n_blocks=[3, 3], n_channels=[16, 32])
    capsules: dict[str, Any] = {"run": lambda model: model(data(2, 1, 28, 28))[1]}
    yield made_by("labml_nn.capsule_networks.mnist:MNISTCapsuleNetworkModel", "", **capsules)
    yield made_by("labml_nn.recurrent_highway_networks:RHN", "", 4, 8, input_size=8, hidden_size=8, depth=2, n_layers=3)
    yield made_by("labml_nn.lstm:LSTM", "", 4, 8, input_size=8, hidden_size=8, n_layers=3, blocks=3)
    noisy: dict[str, Any] = {"run": lambda model: model(data(2, 3, 16, 16), data(2))}
    yield made_by("labml_nn.diffusion.ddpm.unet:UNet", "", n_channels=32, **noisy)


def _recommenders() -> Iterator[Subject]:
    def ranker(name: str, *lists: str, **options: Any) -> Subject:
        def make(_: int) -> Any:
            from torch_rechub.basic.features import SparseFeature
            from torch_rechub.models import ranking

            features = {key: [SparseFeature(letter, 50, 8) for letter in "abc"] for key in lists}
            return getattr(ranking, name)(**features, **options)

        return subject(f"torch_rechub {name}", make, lambda model: model({key: tokens()[:, 0] for key in "abc"}))

    mlp = {"mlp_params": {"dims": [16, 16, 16]}}
    yield ranker("DeepFM", "deep_features", "fm_features", **mlp)
    yield ranker("WideDeep", "wide_features", "deep_features", **mlp)
    yield ranker("DCN", "features", n_cross_layers=3, **mlp)
    yield ranker("DCNv2", "features", n_cross_layers=3, **mlp)
    yield ranker("FiBiNet", "features", **mlp)
    yield ranker("EDCN", "features", n_cross_layers=3, mlp_params={})
