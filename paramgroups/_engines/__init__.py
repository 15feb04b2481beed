"""The ways of distributing a run, each behind `_runtime.engine.Engine`, and distributed checkpoints."""
