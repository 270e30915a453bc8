site_name: osrbench
site_dir: leaderboards/site/manual
use_directory_urls: false
hooks: [tools/mkdocs_hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [md_in_html, pymdownx.superfences, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_toc_entry: false
            separate_signature: true
            merge_init_into_class: true
            filters: public
nav:
  - Overview: README.md
  - How-to:
      - how-to/your-outputs.md
      - how-to/new-rule.md
      - how-to/new-method.md
      - how-to/your-photos.md
  - Manual:
      - splits.md
      - own-data.md
      - evaluation.md
      - rules.md
      - metrics.md
      - methods.md
      - training.md
      - tuning.md
      - leaderboards.md
      - formats.md
      - api.md
  - Results:
      - Tables: leaderboards/TABLES.md
      - findings.md
      - performance.md
  - Project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
