"""Settings and a model -> the plan behind a Plan: the precedence rule. Holds no tensors."""
