"""Stage 3, settings and records -> the layout behind a Plan: the precedence rule. Holds no tensors."""
