"""The conventional words in the names of modules and tensors, and what they tell."""

from __future__ import annotations

import functools
import re
from collections.abc import Container

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Split a name into lower-case words: `lm_head2` and `LMHead` both give `lm`, `head`."""
    return tuple(word.lower() for word in _WORD.findall(name))


class Vocabulary:
    """`name in vocabulary` holds if one of its patterns matches whole words of the name, in a row."""

    def __init__(self, patterns: str, but: Container[str] = ()) -> None:
        self._search = re.compile(rf"(?<![a-z])(?:{'|'.join(patterns.split())})(?![a-z])").search
        self._but = but

    def __contains__(self, name: object) -> bool:
        return bool(self._search("_".join(words(name)))) and name not in self._but


# Layers that give a model's results, and modules that hold such layers.
HEAD = Vocabulary(
    """
    [a-z]*heads? classifiers? classification cls$ clf logits? scores? predictors? predictions? pred regressors? readout
    unembed(ding)? (class|b?box)_embed (conv|proj|embed|linear|fc|projection)_out$ out_?conv outc ^out$ ^fc$ ^fc_mu$
    ^(qa|start|end)_outputs (final|last|output)_(conv|layer|linear|fc|proj|projection|dense)$ ^outputs?$
    ^aux$ to_(pixels|rgb) ^(text|visual|vision|audio|image)_projection$
""",
    but=Vocabulary("query_pos ref_(point|anchor)"),
)  # a detector's queries get their positions from these
# Modules whose results stay inside the network, wherever they are declared.
INNER = Vocabulary("norm ada_?ln modulation mid middle bias$ (attn|attention)s?$", but=HEAD)
# Modules whose lists are branches side by side, and not blocks in series.
BRANCHES = Vocabulary("fpn aspp psp ppm branches")
# Modules that prepare an input or work on the result, and may have a few layers of their own.
AUXILIARY = Vocabulary("pooler neck guidance pre_?net")
# What turns the input, or a condition, into the blocks' width.
INPUT = Vocabulary("""
    [a-z]*(?<!un)embed(s|der|ders|ding|dings)? embs? wte wpe stem patch(ify)? tokenizer subsampl[a-z]* frontend
    (conv|proj|linear|fc|img|txt|x|time|vector|guidance)_in$ ^in_(proj|conv|layer) inputs? ^inc$
    feature_(extractor|projection) pre_?net (caption|context|time|timestep)_proj[a-z]* ^conv_proj$
    guidance ^ada_?ln per_layer query_pos ref_(point|anchor) reference_points
""")
# Tensors that are added to the data or joined to it, and never multiply it.
TOKEN = Vocabulary("""
    tokens? pos positions? positional pe wpe wte [a-z]*embed(s|ding|dings)? embs? cls quer(y|ies) latents? prompts?
    registers? (rel|relative)_[a-z_]*bias
""")
TABLE = Vocabulary("""
    bias(es)? tables? rel relative rpe codes? code(book|vector)s? memory log scale shift gamma beta lambda alpha mask
    freqs? anchors? probe time maa decay mix mu
""")
MATRIX = Vocabulary(
    "weights?$ ^weight kernel proj$ projection$ matrix ^w[a-z]?$ ^w _w$ fc linear dense gate router lora"
)
NORM_BEFORE = Vocabulary("^pre _pre$ emb[a-z]* in input caption context per_layer")
NORM_AFTER = Vocabulary("final last post out output ^(ln|norm)_f$ ^fc_norm$")
# Layers between the last block and the head.
LATE = Vocabulary(
    "pooler pool neck fpn projector ^(text|visual)_proj$ temperature final decoder", but=Vocabulary("embed$")
)
# A network whose features are used, and not its own head.
BODY = Vocabulary("backbones? encoders? enc trunk body base features? extractor tower embedder")
# Where both stand side by side, the first feeds the second.
ENCODER = Vocabulary("^enc(oder)?$ tower projector connector ^visual$ (vision|audio)_(model|encoder)")
DECODER = Vocabulary("^dec(oder)?$ language_model ^llm$")
MIDDLE = Vocabulary("mid middle bottleneck")
COPY = Vocabulary("ema teacher target momentum ref reference averaged swa shadow")
EXPERTS = Vocabulary("experts? moe mo_e")
