"""The conversion of scripts that were written for one GPU."""
