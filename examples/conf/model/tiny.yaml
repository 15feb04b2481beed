_target_: models.TinyLM
width: 96
depth: 3
context: ${context}
