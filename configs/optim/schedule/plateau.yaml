# Step it with scheduler.step(metric).
type: ReduceLROnPlateau
mode: min
factor: 0.1
patience: 10
