# The manual's site. scripts/site collects its pages and builds it.
site_name: distinit
docs_dir: !ENV SITE_SOURCES
exclude_docs: __pycache__
use_directory_urls: false

theme:
  name: material
  # The site loads nothing from other hosts, since clusters are often offline.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: README.md
  - First steps:
      - docs/install.md
      - Tutorial: docs/tutorial.md
      - docs/same-bits.md
      - docs/starting.md
  - Your framework:
      - docs/hugging-face.md
      - docs/lightning.md
      - docs/own-loop.md
      - docs/ddp.md
  - Large jobs:
      - docs/sharding.md
      - docs/failures.md
      - docs/collectives.md
  - Finding faults:
      - docs/comparing.md
      - docs/stuck.md
  - Reference:
      - docs/reference.md
      - Python API: docs/api-python.md
      - C++ API: docs/api-cpp.md
      - docs/examples/README.md
      - docs/performance.md
      - docs/formats.md
      - CHANGELOG.md
      - docs/developing.md
