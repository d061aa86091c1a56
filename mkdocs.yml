site_name: fxshard
docs_dir: build/manual # scripts/docs gathers the pages there.
site_dir: build/site
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            separate_signature: false
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - Tasks:
      - Train in your own loop: docs/training.md
      - Fine-tune with Trainer: docs/trainer.md
      - Train with accelerate: docs/accelerate.md
      - Train with Lightning: docs/lightning.md
      - Generate: docs/generating.md
      - Serve: docs/serving.md
      - Load, save and export: docs/weights.md
      - Fit a model that is too large: docs/memory.md
      - Plan for a cluster: docs/planning.md
      - Profile: docs/profiling.md
      - Use pipeline stages: docs/pipelines.md
      - Split long sequences and experts: docs/long-context-and-experts.md
      - Split irregular programs: docs/irregular-programs.md
      - Run on GPUs: docs/gpus.md
      - Use your own ops and kernels: docs/custom-ops.md
      - Move from DDP or FSDP2: docs/moving.md
      - Debug: docs/troubleshooting.md
  - Concepts:
      - How compiled code behaves: docs/guide.md
      - Checks: docs/checks.md
      - Optimizations: docs/optimizations.md
      - Predictions: docs/predictions.md
      - Transports: docs/transports.md
      - Architecture: docs/architecture.md
  - Reference:
      - Options and functions: docs/reference.md
      - API: docs/api.md
      - Performance: docs/performance.md
      - Operators: docs/operators.md
      - Tested models: docs/architectures.md
      - Testing: docs/testing.md
  - CHANGELOG.md
  - CONTRIBUTING.md
