site_name: jaxrl-gpu
site_description: Reinforcement learning as one compiled JAX program
strict: true
use_directory_urls: false  # so that the built site also opens from the disk
hooks: [docs/hooks.py]
exclude_docs: hooks.py
not_in_nav: source/**
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      pipeline: [trimmer]  # no stop words, which would make "on-policy" and "off-policy" just "policy"
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - notebooks.md
      - own-environment.md
      - robots.md
      - curricula.md
      - own-agent.md
      - tuning.md
      - scaling.md
      - resuming.md
      - papers.md
      - export.md
      - bridges.md
      - gpu.md
      - coming-from.md
      - troubleshooting.md
  - Reference:
      - runs.md
      - environments.md
      - agents.md
  - Benchmarks:
      - results.md
      - performance.md
      - environment-table.md
  - Internals:
      - how-it-works.md
      - fuse.md
  - API:
      - api.md  # docs/hooks.py adds a page for each module that this one lists
