"""Other packages that a script uses: launchers, run managers, trainers and streaming datasets."""
