"""Models of libraries that nobody looked at while the code was written. To keep them a fair test, do not look now.

Each depth is the constructor's argument, or the number of blocks in the architecture's paper.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from model_zoo import Subject, data, tokens
from other_models import made_by, without_compiled_audio


def held_out() -> Iterator[Subject]:
    without_compiled_audio()
    for subjects in (_language_models, _brain_signals, _sound, _images):
        yield from subjects()


def _language_models() -> Iterator[Subject]:
    def logits(model: Any) -> Any:
        outputs = model(tokens(16))
        return outputs[0] if isinstance(outputs, tuple) else outputs

    sizes: dict[str, Any] = {"num_tokens": 50, "dim": 32, "depth": 3, "blocks": 3, "run": logits}
    models: dict[str, dict[str, Any]] = {
        "simple_hierarchical_transformer:HierarchicalTransformer": {"seq_len": 16},
        "block_recurrent_transformer_pytorch:BlockRecurrentTransformer": {"max_seq_len": 16, "block_width": 8},
        "compressive_transformer_pytorch:CompressiveTransformer": {"seq_len": 16},
        "hourglass_transformer_pytorch:HourglassTransformerLM": {"max_seq_len": 16},
        "nGPT_pytorch:nGPT": {},
        "token_shift_gpt:TokenShiftGPT": {"max_seq_len": 16},
    }
    for path, options in models.items():
        yield made_by(path, "", **sizes, **options)
    yield made_by("omninet_pytorch:Omninet", "", 16, 32, blocks=4, dim=32, depth=4)
    yield made_by("agent_attention_pytorch:AgentTransformer", "", 16, 32, blocks=3, dim=32, depth=3, num_agent_tokens=4)
    graph: dict[str, Any] = {"num_tokens": 50, "run": lambda model: model(tokens(6), data(2, 6, 3))}
    yield made_by("egnn_pytorch:EGNN_Network", "", blocks=3, dim=16, depth=3, **graph)


def _brain_signals() -> Iterator[Subject]:
    models: dict[str, dict[str, Any]] = {
        "EEGConformer": {"num_layers": 3, "blocks": 3},
        "Labram": {"num_layers": 3, "blocks": 3},
        "BIOT": {"num_layers": 3, "blocks": 3},
        "CTNet": {"num_layers": 3, "blocks": 3},
        "BDTCN": {"n_blocks": 3, "blocks": 3},
        **{name: {} for name in ("EEGNet", "ShallowFBCSPNet", "Deep4Net", "EEGNeX", "EEGITNet", "EEGTCNet")},
        **{name: {} for name in ("EEGInceptionERP", "SPARCNet", "ContraWR", "SleepStagerChambon2018", "TIDNet")},
    }
    for name, options in models.items():
        yield made_by(f"braindecode.models:{name}", "n_outputs", 8, 1000, n_chans=8, n_times=1000, sfreq=200, **options)


def _sound() -> Iterator[Subject]:
    models: dict[str, dict[str, Any]] = {
        "TDConvNet": {"n_blocks": 3, "n_repeats": 2, "blocks": 6},
        "DPRNN": {"n_repeats": 3, "chunk_size": 8, "blocks": 3},
        "SuDORMRF": {"num_blocks": 3, "blocks": 3},
        "SuDORMRFImproved": {"num_blocks": 3, "blocks": 3},
        "LSTMMasker": {},
    }
    for name, options in models.items():
        yield made_by(f"asteroid.masknn:{name}", "", 16, 64, in_chan=16, n_src=2, **options)
    sizes: dict[str, Any] = {"n_ctx": 16, "n_state": 32, "n_head": 2, "n_layer": 3, "blocks": 3}
    yield made_by("whisper.model:AudioEncoder", "", 5, 32, n_mels=5, **sizes)
    yield made_by("whisper.model:TextDecoder", "", n_vocab=50, run=lambda m: m(tokens(), data(2, 4, 32)), **sizes)


def _images() -> Iterator[Subject]:
    for name in ("yolov8n-cls", "yolo11n-cls"):
        yield made_by("ultralytics.nn.tasks:ClassificationModel", "nc", 3, 64, 64, cfg=f"{name}.yaml", verbose=False)
    for name in ("yolov3-tiny", "yolov5n", "yolov8n"):
        yield made_by("ultralytics.nn.tasks:DetectionModel", "", 3, 64, 64, cfg=f"{name}.yaml", verbose=False)
    depths: dict[str, Any] = {"space_depth": 3, "time_depth": 2, "blocks": 5, "num_frames": 2}
    depths |= {"space_heads": 2, "time_heads": 2, "space_mlp_dim": 48, "time_mlp_dim": 48}
    yield made_by("stam_pytorch:STAM", "num_classes", 2, 3, 32, 32, dim=32, image_size=32, patch_size=8, **depths)
    yield made_by("axial_attention:AxialImageTransformer", "", 16, 8, 8, blocks=3, dim=16, depth=3, reversible=False)
    yield made_by("pytorch_toolbelt.modules.encoders:UnetEncoder", "", 3, 32, 32, blocks=4, num_layers=4)
    for name in ("FactorizedPrior", "ScaleHyperprior", "Cheng2020Anchor"):
        widths = {"N": 8} if "Cheng" in name else {"N": 8, "M": 12}
        yield made_by(f"compressai.models:{name}", "", run=lambda model: model(data(2, 3, 64, 64))["x_hat"], **widths)
