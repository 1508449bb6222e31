site_name: emovote
site_description: Speech emotion recognition with ensembles of classifiers
site_dir: build/site
# Links name .html files, so the pages open without a web server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/generate_reference.py

theme:
  name: material
  font: false  # the default loads Google Fonts
  features: [content.code.copy, navigation.sections, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            # Import the modules: the packages export lazily, and the shared options' docs are appended at import.
            force_inspection: true
            filters: ["!^_"]
            heading_level: 3
            show_bases: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - index.md
  - Guide:
      - guide/prediction.md
      - guide/conversations.md
      - guide/streaming.md
      - guide/web-ui.md
      - guide/server.md
      - guide/corpora.md
      - guide/validation.md
      - guide/evaluation.md
      - guide/report.md
      - guide/fusion.md
      - guide/recipes.md
      - guide/adaptation.md
      - guide/regression.md
      - guide/cross-corpus.md
      - guide/explanation.md
      - guide/robustness.md
      - guide/cnn.md
      - guide/papers.md
      - guide/cluster.md
      - guide/python.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/model-card.md
      - reference/audio.md
      - reference/features.md
      - reference/prosody.md
      - reference/encoders.md
      - reference/formats.md
      - reference/limits.md
      - reference/network.md
      - reference/glossary.md
  - Benchmarks:
      - benchmarks/corpora.md
      - benchmarks/accuracy.md
      - benchmarks/speed.md
      - benchmarks/built-in-model.md
      - benchmarks/adaptation.md
      - benchmarks/cross-corpus.md
      - benchmarks/regression.md
      - benchmarks/robustness.md
      - benchmarks/conversations.md
      - benchmarks/papers.md
      - benchmarks/cnn.md
      - benchmarks/explanation.md
      - benchmarks/audio.md
  - Development:
      - development/architecture.md
      - development/extending.md
