"""python examples/with_transformers.py [OVERRIDE ...]"""

import tempfile

from common import dataset, load_config
from hydra.utils import instantiate
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from paramgroups import annotate
from paramgroups.integrations.transformers import Trainer

if __name__ == "__main__":
    cfg = load_config()
    sizes = {"n_embd": 96, "n_layer": 2, "n_head": 4, "vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, tie_word_embeddings=False))
    annotate(model, {"transformer.wte": "embedding", "transformer.wpe": "embedding", "lm_head": "head"})
    with tempfile.TemporaryDirectory() as output_dir:
        args = TrainingArguments(
            output_dir,
            max_steps=cfg.steps,
            per_device_train_batch_size=cfg.batch_size,
            logging_steps=min(20, cfg.steps),
            max_grad_norm=0,  # the config clips
        )
        data = [{"input_ids": window, "labels": window} for window in dataset(cfg)]
        trainer = Trainer(model, args, train_dataset=data, optimizer_factory=instantiate(cfg.optim))
        trainer.train()
    print(f"last loss: {trainer.state.log_history[-2]['loss']:.3f}")
