type: cosine
warmup: 0
warmup_from: 0
final_factor: null  # 0, unless final_value is set
final_value: null
