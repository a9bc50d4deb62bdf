lr: 0.1
started: ${now:%f}
trainer:
  _target_: fitting.Fit
  lr: ${lr}
hydra:
  run:
    dir: out/run
  sweep:
    dir: out
  job:
    chdir: true
  hydra_logging:
    formatters:
      simple:
        format: "%(message)s"
  job_logging:
    formatters:
      simple:
        format: "%(message)s"
