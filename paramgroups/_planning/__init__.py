"""Settings and a model -> the layout behind a Plan: the precedence rule. Holds no tensors."""
