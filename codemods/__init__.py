"""Source in, findings and patches out. Nothing here runs git, a subprocess or torch."""

__version__ = "0.5.1"
