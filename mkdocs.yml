site_name: agnoload
site_description: Token-budget batches for sequences of varying length, on any number of hosts.
strict: true
use_directory_urls: false # So that the site opens from a disk too.
exclude_docs: "*.py"
hooks: [docs/hooks.py]
extra_css: [style.css]
watch: [agnoload, examples, README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: examples/*

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [docs/hooks.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - Guides:
      - translation.md
      - pretraining.md
      - finetuning.md
      - rollouts.md
      - loss-masks.md
      - your-data.md
      - prepare.md
      - conversations.md
      - cloud-storage.md
      - config.md
      - resuming.md
      - memory.md
  - Frameworks:
      - jax.md
      - pytorch.md
      - tf.md
      - maxtext-torchtitan.md
  - Reference:
      - reference/planning.md
      - reference/batches.md
      - reference/views.md
      - reference/sources.md
      - reference/adapters.md
      - reference/commands.md
      - reference/formats.md
      - reference/stored-formats.md
      - reference/errors.md
      - reference/limits.md
  - Project:
      - benchmarks.md
      - changelog.md
      - contributing.md
      - architecture.md
