"""A layout -> a running optimizer and scheduler.

A step happens in `step.take_step`. A torch group is changed only by a method of `table.GroupTable`.
"""
