# The manual's site. scripts/site collects its pages, and builds it with Zensical.
site_name: distinit
docs_dir: pages
use_directory_urls: false
extra_css: [docs/site.css]

theme:
  # The site loads nothing from other hosts, since clusters are often offline.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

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
