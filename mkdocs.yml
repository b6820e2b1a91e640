site_name: ctx_to_lora
strict: true
use_directory_urls: false # the pages open from the file system
theme:
  name: readthedocs
  highlightjs: false # it would load from a CDN
validation:
  links:
    anchors: warn
    not_found: info # some links point to files of the repository outside docs/
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # parse the source, and import nothing
            filters: ["!^_", "^__init__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
