"""The data of a plan, the ways to divide it, and the planner's checks. A plan holds no tensors."""
