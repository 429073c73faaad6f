site_name: lesionfield
site_description: Outline and measure tumours on PET/CT and diffusion MRI from one click
theme:
  name: material
  font: false
  palette: { scheme: slate, primary: black, accent: cyan }
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - attr_list
  - tables
  - mkdocs-click
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - install.md
  - Tutorials:
      - tutorials/lung-pet-ct.md
      - tutorials/planning.md
      - tutorials/liver-dwi.md
      - tutorials/diffusion-study.md
      - tutorials/whole-body.md
      - tutorials/arrays.md
      - tutorials/agreement-study.md
      - tutorials/slicer.md
  - How-to:
      - how-to/viewer.md
      - how-to/open-scans.md
      - how-to/adc-maps.md
      - how-to/correct.md
      - how-to/review.md
      - how-to/measure-outlines.md
      - how-to/texture.md
      - how-to/compare.md
      - how-to/register.md
      - how-to/follow-therapy.md
      - how-to/export.md
      - how-to/cohorts.md
      - how-to/cluster.md
      - how-to/evaluate.md
      - how-to/adapt.md
  - Methods:
      - model-card.md
      - methods/guo2014.md
      - methods/jha2010.md
      - methods/baselines.md
      - methods/find.md
      - accuracy.md
      - speed.md
  - Reference:
      - coordinates.md
      - reference/commands.md
      - reference/api.md
      - reference/result-format.md
      - reference/case-table.md
      - reference/reading.md
      - reference/suv.md
      - reference/measurements.md
      - reference/ivim.md
      - reference/repeatability.md
      - reference/references.md
      - reference/response.md
      - reference/dicom-exports.md
      - reference/planning.md
      - reference/serve.md
  - Project:
      - contributing.md
      - changelog.md
