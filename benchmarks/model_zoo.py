"""Models of timm, torchvision, diffusers and transformers, bare and as people wrap them, each with a forward pass."""

from __future__ import annotations

import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

Run = Callable[[], Any]
Subject = tuple[str, Callable[[], tuple[nn.Module, Run]]]  # a name, and what builds it on the meta device

_TASKS = [
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "PRETRAINING",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "SEMANTIC_SEGMENTATION",
    "DEPTH_ESTIMATION",
    "MASKED_IMAGE_MODELING",
    "ZERO_SHOT_IMAGE_CLASSIFICATION",
    "VIDEO_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "CTC",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
]
# Their argument for the depth leaves out some blocks, such as a decoder's, or counts something else.
_WITH_MORE_BLOCKS = (
    *("cait", "efficientvit_b", "emo2", "iformer", "lcnetv2", "vit_large_r50", "vitamin", "volo", "xcit"),
    *("albert", "canine", "efficientnet", "funnel", "glpn", "hgnet", "hrm_text", "levit", "longcat"),
    *("vit_mae", "xlstm"),
)
_COUNTS = re.compile(r"(num|n)_(hidden_|encoder_|decoder_|single_)?layers?|(en|de)coder_layers")


class Known(NamedTuple):
    head: set[str]  # empty where no argument of the constructor sizes all outputs
    blocks: int | None  # the depth that the constructor was given


KNOWN: dict[str, Known] = {}  # by the name of each model that has been built


def data(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def tokens(length: int = 16) -> Tensor:
    return torch.ones(2, length, dtype=torch.long)


class Assembled(nn.Module):
    """Members in the order given, and a forward pass."""

    def __init__(self, run: Callable[..., Any], **members: nn.Module) -> None:
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs: Any) -> Any:
        return self.run(self, *inputs)


def _mlp(width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 384), nn.ReLU(), nn.Linear(384, outputs))


def _with_copy(student: nn.Module) -> nn.Module:
    return Assembled(lambda s, x: s.net(x), net=student, slow=copy.deepcopy(student).requires_grad_(False))


def _two_heads(body: nn.Module, width: int, features: Callable[..., Tensor]) -> nn.Module:
    members = {"body": body, "species": nn.Linear(width, 7), "age": _mlp(width, 1)}
    return Assembled(lambda s, x: (s.species(h := features(s.body, x)), s.age(h)), **members)


def _own_head(body: nn.Module, width: int, features: Callable[..., Tensor]) -> nn.Module:
    return Assembled(lambda s, x: s.fc(features(s.backbone, x)), backbone=body, fc=nn.Linear(width, 7))


def _head_first(body: nn.Module, width: int, features: Callable[..., Tensor]) -> nn.Module:
    return Assembled(lambda s, x: s.out(features(s.encoder, x)), out=_mlp(width, 7), encoder=body)


def _frozen_body(body: nn.Module, width: int, features: Callable[..., Tensor]) -> nn.Module:
    return _own_head(body.requires_grad_(False), width, features)


# Each takes a body, the width of its features, and how to get those.
_WRAPPINGS: dict[str, Callable[..., nn.Module]] = {
    "own head": _own_head,
    "head first": _head_first,
    "two heads": _two_heads,
    "frozen copy": lambda *parts: _with_copy(_own_head(*parts)),
    "frozen body": _frozen_body,
}


def timm_models(others: bool = False) -> Iterator[Subject]:
    """The first and the middle model of each of timm's files, and the first in one wrapping."""
    import timm

    def build(name: str, wrapping: str = "") -> tuple[nn.Module, Run]:
        keeps_head = wrapping in ("", "old head feeds", "old head unused")
        home = sys.modules[timm.model_entrypoint(name).__module__]
        with mock.patch.object(home, "build_model_with_cfg", wraps=home.build_model_with_cfg) as constructor:
            model: Any = timm.create_model(name, **({} if keeps_head else {"num_classes": 0}))
        if not name.startswith(_WITH_MORE_BLOCKS):
            KNOWN[f"timm {name}"] = Known(set(), _depth_in(dict(constructor.call_args.kwargs)))
        image = data(2, *model.pretrained_cfg["input_size"])

        def features(body: Any, x: Tensor) -> Any:
            return body.forward_head(body.forward_features(x), pre_logits=True) if "unused" in wrapping else body(x)

        if wrapping:
            model = _WRAPPINGS[wrapping if wrapping in _WRAPPINGS else "own head"](
                model, features(model.eval(), image).shape[-1], features
            )
        return model, lambda: model.train()(image)

    wrappings = [*_WRAPPINGS, "old head feeds", "old head unused"]
    for index, family in enumerate(timm.list_modules()):
        names = timm.list_models(module=family)
        usual = dict.fromkeys([names[0], names[len(names) // 2]])
        for name in sorted({names[-1], names[len(names) // 4]} - usual.keys()) if others else usual:
            yield f"timm {name}", functools.partial(build, name)
        wrapping = wrappings[(index + 3 * others) % len(wrappings)]
        yield f"timm {names[0]}, {wrapping}", functools.partial(build, names[0], wrapping)


def _depth_in(arguments: dict[str, Any]) -> int | None:
    """Return the number of blocks that a constructor is asked for."""
    for key in ("depth", "depths", "layers", "num_blocks", "k_sec"):
        if type(given := arguments.get(key)) is int:
            return given
        if isinstance(given, (list, tuple)) and all(type(count) is int for count in given):
            return sum(given)
    return None


def torchvision_models() -> Iterator[Subject]:
    """One size of each model. Detectors and aux heads run as in training."""
    from torchvision import models

    def build(name: str, kind: str) -> tuple[nn.Module, Run]:
        options = {"weights_backbone": None} if kind in ("detection", "segmentation") else {}
        with torch.device("cpu"):  # some constructors compute with tensors, and detectors choose among their boxes
            model = models.get_model(name, **options, **({"aux_loss": True} if kind == "segmentation" else {}))
        if kind == "detection":
            return model, functools.partial(_detect, model)
        size = 299 if "inception" in name else 224
        inputs = {"video": [data(2, 3, 16, size, size)], "optical_flow": [data(2, 3, size, size)] * 2}
        return model.to("meta"), lambda: model(*inputs.get(kind, [data(2, 3, size, size)]))

    seen = set()
    for name in models.list_models():
        kind, family = models.get_model_builder(name).__module__.split(".")[-2], re.sub(r"[\d_]+[a-z]?$", "", name)
        if kind != "quantization" and (family := re.sub(r"(?<=net)_[xy]_.*|(?<=[a-z]{3})\d+", "", family)) not in seen:
            seen.add(family)
            yield f"torchvision {name}", functools.partial(build, name, kind)


def _detect(model: Any) -> Any:
    """torchvision's compiled operators need the torch that they were built with, so plain ones stand in for them."""

    def pool(features: Tensor, boxes: Tensor, output_size: Any, *args: Any, **kwargs: Any) -> Tensor:
        return nn.functional.adaptive_avg_pool2d(features, output_size)[boxes[:, 0].long()]

    with (
        torch.device("cpu"),
        mock.patch("torchvision.ops.boxes.batched_nms", lambda boxes, *_: torch.arange(min(8, len(boxes)))),
        mock.patch("torchvision.ops.poolers.roi_align", pool),
        mock.patch("torchvision.models.detection.roi_heads.roi_align", pool),
    ):
        model.transform.min_size = (320,)
        target = {
            "boxes": torch.tensor([[20.0, 20, 200, 200]]),
            "labels": torch.tensor([1]),
            "masks": torch.ones(1, 320, 320, dtype=torch.uint8),
            "keypoints": torch.tensor([[[50.0, 50, 1]] * 17]),
        }
        return model([data(3, 320, 320)] * 2, [target] * 2)


def diffusers_models() -> Iterator[Subject]:
    """Each class that runs from its default arguments, on inputs that are guessed from the arguments' names."""
    import diffusers

    def build(cls: Any) -> tuple[nn.Module, Run]:
        defaults = {key: value.default for key, value in inspect.signature(cls).parameters.items()}
        model = cls(**{key: min(n, 3) for key, n in defaults.items() if _COUNTS.fullmatch(key) and type(n) is int})
        return model, lambda: _first_that_runs(model, _diffusers_inputs(model))

    for name in dir(diffusers):
        if re.search(r"Model$|^Autoencoder", name) and not name.startswith(("Flax", "Onnx")):
            try:
                cls = getattr(diffusers, name)
            except (ImportError, RuntimeError):
                continue
            if isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin):
                yield f"diffusers {name}", functools.partial(build, cls)


def _diffusers_inputs(model: Any) -> Iterator[dict[str, Any]]:
    def size(*keys: str) -> int:
        return next((value for key in keys if type(value := model.config.get(key)) is int), 3)

    first, *others = inspect.signature(model.forward).parameters
    channels = size("in_channels", "num_channels")
    text = size(*["caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "cross_attention_dim"])
    known = {
        "timestep": torch.ones(2),
        "encoder_hidden_states": data(2, 16, text),
        "encoder_attention_mask": torch.ones(2, 16),
        "pooled_projections": data(2, size("pooled_projection_dim")),
        "class_labels": torch.ones(2, dtype=torch.long) if "DiT" in type(model).__name__ else None,
        "controlnet_cond": data(2, 3, 256, 256),
        "guidance": torch.ones(2) if model.config.get("guidance_embeds") else None,
        "img_ids": torch.ones(16, 3),
        "txt_ids": torch.ones(16, 3),
    }
    for shape in ((channels, 32, 32), (channels, 1, 32, 32), (channels, 9, 32, 32), (16, channels), (channels, 256)):
        yield {first: data(2, *shape), **{key: known[key] for key in others if key in known}}


def _first_that_runs(model: nn.Module, candidates: Iterator[dict[str, Any]]) -> Any:
    """A later call skips the inputs that have failed, so that an example is one pass."""
    for attempt, inputs in enumerate(candidates):
        try:
            if attempt >= vars(model).get("_failed_inputs", 0):
                return model(**inputs)
        except Exception as error:
            last, vars(model)["_failed_inputs"] = error, attempt + 1
    raise last


def transformers_models(others: bool = False) -> Iterator[Subject]:
    """Up to two task models of each architecture, with at most 4 blocks in a stack. One in 6 is also wrapped."""
    import transformers
    from transformers.models.auto import modeling_auto

    def build(kind: str, name: str) -> tuple[nn.Module, Run]:
        config = transformers.AutoConfig.for_model(kind)
        _shorten(config)
        model = getattr(transformers, name)._from_config(config, experts_implementation="batched_mm").eval()
        if not (config.sub_configs or config.is_encoder_decoder or kind.startswith(_WITH_MORE_BLOCKS)):
            sizes = vars(config)
            depth = _depth_in(sizes) if "depths" in sizes else getattr(config, "num_hidden_layers", None)
            KNOWN[f"transformers {kind} {name}"] = Known(set(), depth if type(depth) is int else None)
        return model, lambda: _first_that_runs(model, _transformers_inputs(model))

    def wrapped(kind: str, name: str, wrapping: str) -> tuple[nn.Module, Run]:
        body: Any = build(kind, name)[0].base_model

        def features(body: nn.Module, _: None) -> Any:
            states = _first_that_runs(body, _transformers_inputs(body)).last_hidden_state
            return states.mean((2, 3) if states.ndim == 4 else 1)

        model = _WRAPPINGS[wrapping](body, features(body, None).shape[-1], features)
        return model, lambda: model(None)

    classes: dict[str, dict[str, None]] = {}
    for task in _TASKS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            classes.setdefault(kind, {})[name if isinstance(name, str) else name[-1]] = None
    for index, (kind, found) in enumerate(sorted(classes.items())):
        names = list(found)
        usual = dict.fromkeys([names[index % len(names)], names[-1]])
        for name in [name for name in names if name not in usual] if others else usual:
            yield f"transformers {kind} {name}", functools.partial(build, kind, name)
        if index % 6 == 3 * others:
            wrapping = list(_WRAPPINGS)[index // 6 % len(_WRAPPINGS)]
            yield f"transformers {kind}, {wrapping}", functools.partial(wrapped, kind, names[0], wrapping)


def _shorten(config: Any) -> None:
    layers = vars(config).get("num_hidden_layers")
    for key, value in list(vars(config).items()):
        if getattr(config, "out_indices", None) is None and type(value) is list and len(value) == layers:
            setattr(config, key, value[:4])
        elif key == "use_cache":
            config.use_cache = False
        elif _COUNTS.fullmatch(key) and type(value) is int and not getattr(config, "out_indices", None):
            setattr(config, key, min(value, 4))
        elif key == "pad_token_id" and value is None:
            config.pad_token_id = 0
        elif hasattr(value, "model_type"):
            _shorten(value)


def _transformers_inputs(model: Any) -> Iterator[dict[str, Any]]:
    config, taken = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 224
    image = (getattr(vision, "num_channels", 3), *(size if isinstance(size, (list, tuple)) else (size, size)))
    bins = getattr(config, "num_mel_bins", 80)
    known = {
        "input_ids": [tokens(), tokens(128)],
        "decoder_input_ids": [tokens()],
        "pixel_values": [data(2, *image), data(2, getattr(config, "num_frames", 8), *image)],
        "pixel_values_videos": [data(2, getattr(config, "num_frames", 8), *image)],
        "input_values": [data(2, 4000), data(2, getattr(config, "max_length", 8), bins)],
        "input_features": [data(2, bins, 3000), data(2, 200, bins), data(2, 200, 160)],
    }
    for attempt in range(3):
        yield {key: values[attempt % len(values)] for key, values in known.items() if key in taken}
    if "input_ids" in taken:  # a picture or a sound would need tokens that stand for it
        yield {"input_ids": tokens()}


LIBRARIES: dict[str, Callable[[], Iterator[Subject]]] = {
    "timm": timm_models,
    "torchvision": torchvision_models,
    "diffusers": diffusers_models,
    "transformers": transformers_models,
    # Other sizes, tasks and wrappings. To keep these a fair test, do not change the code for their sake.
    "timm-others": functools.partial(timm_models, others=True),
    "transformers-others": functools.partial(transformers_models, others=True),
}
