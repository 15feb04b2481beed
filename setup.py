"""Finds the packages. All else is in setup.cfg."""

from setuptools import find_packages, setup

# The presets lie in `configs/`, outside the package's folder, so no search finds them.
setup(packages=[*find_packages(include=["paramgroups*"]), "paramgroups.configs"])
