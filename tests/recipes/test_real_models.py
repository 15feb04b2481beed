"""Recipes for rows and pieces, on the models of transformers and diffusers, against loops that do it by hand."""

import copy

import pytest
import torch
import transformers as hf
from fixed_gradients import miss, noise
from helpers import assert_same_weights, box
from torch import nn, optim

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}


def tokens(step):
    return torch.randint(20, (4, 6), generator=torch.Generator().manual_seed(step))


def language_loss(model, step):
    return model(tokens(step), labels=tokens(step)).loss


def train(model, loss, optimizer, scheduler, steps=6):
    for step in range(steps):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        scheduler.step()
    return model


def restoring_old_rows(model, loss, tables):
    """As diffusers' script does it: step the whole tables, and then put the old rows back."""
    old, optimizer = [table[:17].detach().clone() for table in tables], optim.AdamW(tables, lr=5e-4)
    for step in range(6):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        for table, rows in zip(tables, old):
            table.detach()[:17] = rows
    return model


@pytest.mark.parametrize("is_tied", [True, False])
def test_new_tokens_in_a_language_model(preset, is_tied):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**{**SMALL, "vocab_size": 17}, tie_word_embeddings=is_tied))
    model.resize_token_embeddings(20, mean_resizing=False)
    expected = copy.deepcopy(model)
    restoring_old_rows(expected, language_loss, [*{expected.lm_head.weight, expected.model.embed_tokens.weight}])
    train(model, language_loss, *preset("optim=new_tokens", "optim.groups.tokens.rows='-3:'")(model))
    assert_same_weights(model, expected, atol=1e-6)


def diffusion_model():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
    unet = UNet2DConditionModel(**blocks, **sizes, cross_attention_dim=16)
    return box(unet=unet, text_encoder=hf.CLIPTextModel(hf.CLIPTextConfig(**SMALL, bos_token_id=0, eos_token_id=1)))


def denoising_loss(model, step):
    guess = model.unet(noise((4, 4, 4, 4), step), step, model.text_encoder(tokens(step))[0]).sample
    return 50 * nn.functional.mse_loss(guess, noise(guess.shape, step, "target"))


def test_textual_inversion(preset):
    expected = copy.deepcopy(model := diffusion_model())
    restoring_old_rows(expected, denoising_loss, [expected.text_encoder.get_input_embeddings().weight])
    train(model, denoising_loss, *preset("optim=new_tokens", "optim.groups.tokens.rows='17:'")(model))
    assert_same_weights(model, expected, atol=1e-6)


def test_a_diffusers_lora_whose_text_encoder_stops_half_way(preset):
    from peft import LoraConfig

    model = diffusion_model().requires_grad_(False)
    model.unet.add_adapter(LoraConfig(r=2, target_modules=["to_k", "to_v"], init_lora_weights=False))
    model.text_encoder.add_adapter(LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    start, expected = copy.deepcopy(model), copy.deepcopy(model.eval())
    unet, text = ([p for p in part.parameters() if p.requires_grad] for part in expected.children())
    by_hand = optim.AdamW([{"params": unet}, {"params": text, "lr": 5e-6}], lr=1e-4, weight_decay=1e-4)
    for step in range(6):
        if step == 3:
            expected.text_encoder.requires_grad_(False)
        by_hand.zero_grad()
        denoising_loss(expected, step).backward()
        nn.utils.clip_grad_norm_(unet + text, 1.0)
        by_hand.step()
    train(model, denoising_loss, *preset("optim=diffusers_lora")(dict(model.named_children()), total_steps=6))
    for name in ("unet", "text_encoder"):
        assert miss(*(getattr(own, name) for own in (model, expected, start))) < 0.01


def check_muon(model, factory, loss, matrices):
    """`matrices(name, tensor)` gives views of what Muon should get, or nothing for a tensor of AdamW's."""
    start, expected = copy.deepcopy(model.eval()), copy.deepcopy(model)
    named = dict(expected.named_parameters())

    def views(of):
        return [view for name, param in named.items() for view in matrices(name, of(param))]

    own = [nn.Parameter(view.clone().contiguous()) for view in views(torch.Tensor.detach)]
    rest = [param for name, param in named.items() if not matrices(name, param)]
    muon = optim.Muon(own, lr=0.02, weight_decay=0.01)
    adamw = optim.AdamW(rest, lr=3e-4, betas=(0.9, 0.95), weight_decay=0.01)
    for step in range(2):
        expected.zero_grad()
        loss(expected, step).backward()
        for param, grad in zip(own, views(lambda param: param.grad)):
            param.grad = grad.contiguous()
        muon.step()
        adamw.step()
        for view, param in zip(views(torch.Tensor.detach), own):
            view.copy_(param.detach())
    assert miss(train(model, loss, *factory(model), steps=2), expected, start) < 0.05  # Muon works in bfloat16


CONSTANT, HEADS = ("optim/schedule=constant", "optim.rules.heads.split.size=8")


def test_muon_by_head_on_gpt2(preset):
    def matrices(name, tensor):
        return tensor.split(8, 1) if "c_attn.weight" in name else [tensor] if ".h." in name and tensor.ndim == 2 else []

    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=20, bos_token_id=0, eos_token_id=1)
    )
    check_muon(model, preset("optim=muon_by_head", CONSTANT, HEADS), language_loss, matrices)


def test_muon_by_head_on_a_model_of_experts(preset):
    def matrices(name, tensor):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            return tensor.split(8)
        return list(tensor) if ".experts." in name else [tensor] if ".layers." in name and tensor.ndim == 2 else []

    experts = {"moe_intermediate_size": 8, "num_experts": 2, "num_experts_per_tok": 2, "num_key_value_heads": 1}
    model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**SMALL, **experts))
    check_muon(model, preset("optim=muon_by_head", CONSTANT, HEADS), language_loss, matrices)


def test_muon_on_a_resnet(preset):
    def loss(model, step):
        return model(noise((4, 3, 32, 32), step), labels=torch.tensor([0, 1, 1, 0])).loss

    def matrices(name, tensor):
        return [tensor.flatten(1)] if tensor.ndim == 4 and "embedder" not in name else []

    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    check_muon(hf.ResNetForImageClassification(config), preset("optim=muon_conv", CONSTANT), loss, matrices)
