# `make docs` copies the pages to build/manual, in the repository's own layout, so that their links work in both places.
site_name: Liftline
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false # so that the site opens from a disk
strict: true
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: |
  __pycache__/
  /docs/hooks.py

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from elsewhere; Pygments colours the code instead
  navigation_depth: 2
extra_css: [docs/style.css]

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false }
            filters: ["!^_", "!^(expand|build|get_config|from_config|is_block|stratum_shares|columns_with)$"]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Start:
      - README.md
      - docs/concepts.md
  - Tutorials:
      - docs/tutorials/uplift.md
      - docs/tutorials/recs.md
      - docs/tutorials/incremental.md
      - docs/tutorials/mailers.md
  - How to:
      - docs/how-to/designs.md
      - docs/how-to/questions.md
      - docs/how-to/observational.md
      - docs/how-to/targeting.md
      - docs/how-to/explaining.md
      - docs/how-to/planning.md
      - docs/how-to/click-logs.md
      - docs/how-to/attributes.md
      - docs/how-to/debiasing.md
      - docs/how-to/impressions.md
      - docs/how-to/serving.md
      - docs/how-to/off-policy.md
      - docs/how-to/in-process.md
      - docs/how-to/python.md
      - docs/how-to/scripting.md
      - docs/how-to/nightly.md
      - docs/how-to/retraining.md
      - docs/how-to/runbook.md
      - docs/how-to/clusters.md
      - docs/how-to/gpu.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/api.md
      - docs/reference/inputs.md
      - docs/reference/outputs.md
      - docs/reference/checks.md
      - docs/reference/privacy.md
      - docs/reference/sizing.md
  - Evidence:
      - docs/methods.md
      - docs/quality.md
      - docs/performance.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
