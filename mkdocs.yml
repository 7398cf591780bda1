site_name: Pullback
site_dir: build/docs
use_directory_urls: false  # So that the pages can be read from a disk.
theme: readthedocs
nav:
  - Home: index.md
  - tutorial.md
  - Tasks:
      - training.md
      - evaluation.md
      - pretrained.md
      - pytorch.md
      - resume.md
      - debugging.md
      - speed.md
      - scaling.md
      - deployment.md
  - Topics:
      - tensors.md
      - derivatives.md
      - layers.md
      - data.md
      - callbacks.md
      - command_line.md
      - coming_from.md
  - Reference:
      - glossary.md
      - formats.md
      - platforms.md
      - compatibility.md
      - CHANGELOG.md
  - The project:
      - performance.md
      - architecture.md
      - CONTRIBUTING.md
validation:
  omitted_files: warn
  anchors: warn
hooks: [docs/tools/pages.py]
exclude_docs: /tools/
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            heading_level: 1
            annotations_path: source  # Or else `bool` would be shown as the dtype `pb.bool`.
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_attribute_values: false
            inherited_members: [__call__, recent]
            filters: public
            extensions: [docs/tools/made_functions.py]
