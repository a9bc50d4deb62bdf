- id: migrate-ddp
  name: migrate-ddp
  description: Find code that breaks on several GPUs.
  entry: migrate-ddp check
  language: python
  files: \.(py|ipynb|sh|bash|slurm|sbatch)$
  require_serial: true # each call reads the whole project
