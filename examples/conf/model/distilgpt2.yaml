# Needs transformers, and downloads the model from huggingface.co. Use it through experiment=distilgpt2.
_target_: transformers.AutoModelForCausalLM.from_pretrained
pretrained_model_name_or_path: ${tokenizer}
