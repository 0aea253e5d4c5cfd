project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    grid:
      body-width: 1050px

website:
  title: neural_encoding
  search: true
  navbar:
    background: primary
    left:
      - { text: Manual, href: index.ipynb }
      - { text: API, href: api.qmd }
      - { text: Papers, href: 8_papers/index.ipynb }
      - text: Code
        menu:
          - { text: Basics and data, href: 0_basics/00_package.ipynb }
          - { text: Networks and solvers, href: 2_nets/17_own_modules.ipynb }
          - { text: Models, href: 4_features/00_parts.ipynb }
          - { text: Analysis and interfaces, href: 5_analysis/49_sampling.ipynb }
  # Quarto renders the sidebar anew for each page, so several short ones build faster than a long one.
  sidebar:
    - title: Manual
      style: floating
      collapse-level: 2
      contents:
        - index.ipynb
        - { section: Guides, contents: "9_guides/*.ipynb" }
        - api.qmd
    - title: Papers
      style: floating
      collapse-level: 1
      contents:
        - { section: The papers' figures, href: 8_papers/index.ipynb, contents: "8_papers/[0-3]*.ipynb" }
        - { section: Parts of the papers' figures, contents: "8_papers/[5-7]*.ipynb" }
    - title: Basics and data
      style: floating
      collapse-level: 1
      contents:
        - { section: Basics, contents: "0_basics/*.ipynb" }
        - { section: Data, contents: "1_data/*.ipynb" }
        - { section: Readers of files, contents: "1_data/formats/*.ipynb" }
    - title: Networks and solvers
      style: floating
      collapse-level: 1
      contents:
        - { section: Networks, contents: "2_nets/*.ipynb" }
        - { section: Solvers, contents: "3_solvers/*.ipynb" }
    - title: Models
      style: floating
      collapse-level: 1
      contents:
        - { section: Feature spaces, contents: "4_features/*.ipynb" }
        - { section: Readouts, contents: "4_readouts/*.ipynb" }
        - { section: Models, contents: "4_models/*.ipynb" }
    - title: Analysis and interfaces
      style: floating
      collapse-level: 1
      contents:
        - { section: Analysis, contents: "5_analysis/*.ipynb" }
        - { section: Plots, contents: "6_plots/*.ipynb" }
        - { section: Interfaces, contents: "7_interfaces/*.ipynb" }
