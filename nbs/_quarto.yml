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
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - { section: Guides, contents: "9_guides/*.ipynb" }
      - api.qmd
      - { section: The papers' figures, href: 8_papers/index.ipynb, contents: "8_papers/[0-3]*.ipynb" }
      - { section: Basics, contents: "0_basics/*.ipynb" }
      - { section: Data, contents: "1_data/*.ipynb" }
      - { section: Readers of files, contents: "1_data/formats/*.ipynb" }
      - { section: Networks, contents: "2_nets/*.ipynb" }
      - { section: Solvers, contents: "3_solvers/*.ipynb" }
      - { section: Feature spaces, contents: "4_features/*.ipynb" }
      - { section: Readouts, contents: "4_readouts/*.ipynb" }
      - { section: Models, contents: "4_models/*.ipynb" }
      - { section: Analysis, contents: "5_analysis/*.ipynb" }
      - { section: Plots, contents: "6_plots/*.ipynb" }
      - { section: Parts of the papers' figures, contents: "8_papers/[5-7]*.ipynb" }
      - { section: Interfaces, contents: "7_interfaces/*.ipynb" }
