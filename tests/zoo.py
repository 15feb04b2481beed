"""Tiny models with the parameter names of published ones."""

import torch
import transformers as hf
from helpers import box
from peft import LoraConfig, get_peft_model
from torch import nn

SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(**SMALL, num_hidden_layers=3, max_position_embeddings=16))


def gpt2():
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_hidden_layers=2, tie_word_embeddings=False))


def lora_llama():
    targets = ["q_proj", "v_proj", "embed_tokens"]
    return get_peft_model(llama(), LoraConfig(r=2, target_modules=targets, modules_to_save=["lm_head", "model.norm"]))


def mamba():
    model = hf.MambaForCausalLM(hf.MambaConfig(vocab_size=32, hidden_size=16, state_size=4, num_hidden_layers=2))
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", ".D")):
            parameter._no_weight_decay = True
    return model


def resnet(depths=(1, 1)):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=list(depths), layer_type="basic")
    return hf.ResNetForImageClassification(config)


class ViTBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(8), box(qkv=nn.Linear(8, 24), proj=nn.Linear(8, 8))
        self.ls1, self.mlp = box(gamma=(8,)), box(fc1=nn.Linear(8, 16), fc2=nn.Linear(16, 8))

    def forward(self, x):
        attended = nn.functional.scaled_dot_product_attention(*self.attn.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.ls1.gamma * self.attn.proj(attended)
        return x + self.mlp.fc2(self.mlp.fc1(x).relu())


class ViT(nn.Module):
    """It takes images of 32 by 32."""

    def __init__(self, depth, head):
        super().__init__()
        self.cls_token, self.pos_embed = nn.Parameter(torch.ones(1, 1, 8)), nn.Parameter(torch.ones(1, 5, 8))
        self.patch_embed = box(proj=nn.Conv2d(3, 8, 4, 16))
        self.blocks, self.norm, self.head = nn.Sequential(*(ViTBlock() for _ in range(depth))), nn.LayerNorm(8), head

    def forward(self, images):
        x = torch.cat([self.cls_token.expand(len(images), 1, 8), self.patch_embed.proj(images).flatten(2).mT], 1)
        x = self.norm(self.blocks(x + self.pos_embed))[:, 0]
        return self.head(x) if self.head else x


def vit(depth=4, head=None):
    return ViT(depth, head)


def vit_classifier():
    return vit(head=nn.Linear(8, 3))


def dinov2():
    return box(backbone=vit(2), dino_head=box(mlp=nn.Linear(8, 4), last_layer=nn.Linear(4, 6, bias=False)))


def detr():
    def conv():
        return nn.Conv2d(4, 4, 3, bias=False)

    stages = {f"layer{number}": nn.Sequential(box(conv1=conv(), conv2=conv())) for number in range(1, 5)}
    positions = box(row_embed=nn.Embedding(4, 4), col_embed=nn.Embedding(4, 4))
    return box(
        transformer=nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        class_embed=nn.Linear(8, 3),
        bbox_embed=nn.Linear(8, 4),
        query_embed=nn.Embedding(5, 8),
        input_proj=nn.Conv2d(4, 8, 1),
        backbone=nn.Sequential(box(body=box(conv1=conv(), **stages)), positions),
    )


def precedence():
    """One member for each way in which two annotations can meet."""

    def node(tags=None, **members):
        return box(tags, w=(2,), **members)

    cases = {  # the member, and the root's keys for it
        "plain": (node(sub=node()), {}),
        "member": (node(sub=node()), {"": "a"}),
        "self_vs_member": (node({"self": "b"}, sub=node()), {"": "a"}),
        "param_vs_self": (node({"self": "a", "w": "b"}, sub=node()), {}),
        "member_vs_self": (node({"self": "a", "sub": "c"}, sub=node(), other=node()), {}),
        "own_param": (node({"w": "b"}), {".w": "a"}),
        "own_member": (node({"sub": "b"}, sub=node()), {".sub": "a"}),
        "dotted": (node(sub=node(), other=node()), {".w": "b", ".sub": "c"}),
        "deep": (node(x=node(y=node(sub=node()))), {".x.y.w": "c"}),
        "dotted_self": (node(sub=node()), {".self": "a"}),
        "dotted_vs_self": (node({"self": "b"}, sub=node()), {".w": "a"}),
        "lin": (nn.Linear(2, 2), {"": "a"}),
        "lin2": (nn.Linear(2, 2), {".bias": "b"}),
        "seq": (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), {".1": "c"}),
        "back": (node(sub=node({"self": "default"})), {"": "a"}),
        "frozen": (node().requires_grad_(False), {"": "a"}),
    }
    tags = {name + key: group for name, (_, keys) in cases.items() for key, group in keys.items()}
    return node(tags, **{name: member for name, (member, _) in cases.items()})
