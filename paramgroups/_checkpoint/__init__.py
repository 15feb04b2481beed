"""State by name. Loads, refreshes and state files all pair saved state with live tensors in `match.match_state`."""
