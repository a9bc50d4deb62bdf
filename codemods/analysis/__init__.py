"""Static analysis of a project, in three layers: `source`, `inference` and `pytorch`."""
