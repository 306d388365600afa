site_name: feedline
site_description: Raw files to training batches, the same on any number of ranks and exactly resumable.
use_directory_urls: false  # So that the site also opens from the disk.
strict: true
docs_dir: build/docs  # tools/site_pages.py fills it.
extra_css: [site.css]

theme:
  font: false  # Its fonts would come from another site.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }

nav:
  - Home: index.md
  - Get started:
      - quickstart.md
      - why.md
      - starting.md
      - configuration.md
  - Jobs:
      - guides/pretraining.md
      - guides/large-runs.md
      - guides/fine-tuning.md
      - guides/images.md
      - guides/detection.md
      - guides/speech.md
      - guides/video.md
      - guides/recommenders.md
      - guides/trees.md
  - Trainers:
      - Overview and PyTorch: guides/trainers.md
      - guides/trainers/lightning.md
      - guides/trainers/transformers.md
      - guides/trainers/trl.md
      - guides/trainers/accelerate.md
      - guides/trainers/torchtitan.md
      - guides/trainers/jax.md
      - guides/trainers/ray-train.md
  - How to:
      - guides/batches.md
      - guides/media.md
      - guides/augmentation.md
      - guides/sampling.md
      - guides/caching.md
      - guides/scaling.md
      - guides/bottlenecks.md
      - guides/extending.md
      - troubleshooting.md
  - Concepts:
      - concepts/stream.md
      - concepts/shuffle.md
      - concepts/mixing.md
      - concepts/resume.md
      - concepts/lanes.md
      - concepts/memory.md
      - glossary.md
  - Reference:
      - api.md
      - cli.md
      - reference/places.md
      - reference/formats.md
      - reference/text-formats.md
      - reference/binary-formats.md
      - reference/media-formats.md
      - reference/tables.md
      - reference/sources.md
      - performance.md
      - compatibility.md
      - changelog.md
  - Internals:
      - architecture.md
      - internals/runtime.md
      - internals/order.md
      - internals/stored.md
      - internals/adding.md
      - contributing.md
