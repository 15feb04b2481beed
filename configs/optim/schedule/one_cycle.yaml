# Each group's lr is its peak.
type: OneCycleLR
pct_start: 0.3
div_factor: 25
final_div_factor: 1e4
cycle_momentum: true  # replaces the optimizer's momentum or betas[0]
