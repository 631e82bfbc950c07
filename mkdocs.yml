site_name: jaxinfo
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Walk-throughs:
      - batched-experiment.md
      - fitting-a-density.md
      - training-step.md
  - Topics:
      - distributions.md
      - tails.md
      - measures.md
      - fitting.md
      - data.md
      - judging.md
      - models.md
      - variational.md
      - estimating.md
      - losses.md
      - scaling.md
      - gpu.md
      - storing.md
      - bayes.md
      - deciding.md
      - explaining.md
      - aligning.md
      - plotting.md
  - About:
      - migrating.md
      - accuracy.md
      - performance.md
      - contributing.md
  - Reference:
      - reference/index.md
      - reference/adding-a-family.md
      - Methods of a family: reference/families.md
      - jaxinfo: reference/jaxinfo.md
      - align: reference/align.md
      - bayes: reference/bayes.md
      - bijectors: reference/bijectors.md
      - coding: reference/coding.md
      - decision: reference/decision.md
      - estimate: reference/estimate.md
      - explain: reference/explain.md
      - plot: reference/plot.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 1
            show_root_heading: true
            show_source: false
            filters: ["!^_", '!^(as_dirichlet|reinterpreted_axes|known_fisher_information|expectation_step|align_with_\w+|differs_\w+|has_index_out_of_range|\w+_bijector|matches_bijector_type|unchecked_log_mass|compute_kl_from_bases)$']
            docstring_options:
              warn_missing_types: false
