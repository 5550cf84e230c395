site_name: jaxreplay
site_description: Functional replay and returns for reinforcement learning in JAX
strict: true
use_directory_urls: false # so that site/index.html works without a server

theme:
  name: readthedocs
  highlightjs: false # which the reader's browser would fetch; Pygments colours the code as the site is built
extra_css: [site.css]

nav:
  - Start: index.md
  - Learn:
      - Overview and limits: overview.md
      - tutorial.md
      - choosing.md
      - glossary.md
      - troubleshooting.md
  - Guide:
      - buffers.md
      - boundaries.md
      - around.md
      - goals.md
      - returns.md
      - transforms.md
      - environments.md
      - gymnasium.md
      - datasets.md
      - python-loops.md
      - checkpoints.md
      - disk.md
      - devices.md
      - actors.md
      - recipes.md
      - porting.md
      - examples.md
      - coming-from.md
      - performance.md
      - architecture.md
  - Notebooks: # `make docs` writes these pages
      - notebooks/1_tour.md
      - notebooks/2_priorities.md
      - notebooks/3_returns.md
      - notebooks/4_transforms.md
      - notebooks/5_goals.md
      - notebooks/6_dataset.md
      - notebooks/7_accelerator.md
  - API reference:
      - api/buffers.md
      - api/returns.md
      - api/transforms.md
      - api/datasets.md
      - api/interop.md
  - Project:
      - changelog.md
      - contributing.md

hooks: [docs/root_pages.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight: { noclasses: true, pygments_style: default }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
