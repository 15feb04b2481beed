"""A plan -> a running optimizer and scheduler.

Every step goes through `step.run`. A torch group is changed only by a method of `table.GroupTable`, and the counts only
by one of `clock.Clock`. What differs between ways of distributing a run is behind `engine.Engine`.
"""
