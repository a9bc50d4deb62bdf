import importlib


def create(name):
    return getattr(importlib.import_module(f"lab.nets.{name}_net"), name.upper())()
