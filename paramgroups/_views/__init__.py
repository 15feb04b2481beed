"""Shows an optimizer class other tensors than the model's: float32 values, some rows, or pieces.

Those are called targets. They and their state exist only while the class works. At any other time the groups hold the
model's parameters, and each parameter has one entry in the state.
"""
