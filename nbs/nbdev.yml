project:
  output-dir: _docs

website:
  title: "neural_encoding"
  site-url: "/"
  description: "Predict how visual cortex responds to an image"
  repo-branch: main
  repo-url: ""
