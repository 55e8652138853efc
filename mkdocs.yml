# `make manual` builds this. It needs neither the network nor the compiled library.
site_name: sievelet
site_description: int8 and sparse neural networks, fast on NVIDIA GPUs and CPUs
site_dir: build/manual
use_directory_urls: false  # so that the pages also open from the disk
strict: true

theme:
  name: readthedocs
  highlightjs: false  # which a reader's browser would fetch from another site
  navigation_depth: 3
extra_css: [site/manual.css]

exclude_docs: |
  /site/Doxyfile
  /site/*.dox
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
      pygments_style: friendly
  - pymdownx.superfences

hooks: [docs/site/doxygen.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            extensions: [griffe_sphinx]  # reads `#:` comments
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Getting started:
      - Your first model: index.md
      - Installing: install.md
      - Which setting should I use?: settings.md
      - What is supported: support.md
      - Troubleshooting: troubleshooting.md
      - Moving from other libraries: moving.md
  - PyTorch models:
      - Converting: convert.md
      - Compiling: compile.md
      - Convolutional networks: networks.md
      - Pruning: pruning.md
      - Checkpoints: checkpoints.md
      - Several devices: distributed.md
      - Exporting: export.md
  - Operators:
      - The int8 layer: linear.md
      - Convolution: conv.md
      - Sparse layers: sparse.md
      - Non-maximum suppression: nms.md
      - Detection: detect.md
      - Graphs: graph.md
      - Importing ONNX: onnx.md
      - Saving and loading: files.md
      - Streams and processes: runtime.md
      - From C++: cpp.md
  - Measurements:
      - Performance: performance.md
      - Transformers: performance/transformers.md
      - Networks and detectors: performance/networks.md
      - The CPU: performance/cpu.md
      - int8 products: performance/int8.md
      - Sparse products: performance/sparse.md
      - NMS: performance/nms.md
      - Graphs: performance/graphs.md
      - The sm_80 kernels: performance/sm80.md
      - Scaling: performance/scaling.md
      - Accuracy: accuracy.md
  - Reference:
      - sievelet: reference/sievelet.md
      - sievelet.torch: reference/torch.md
      - C++: reference/cpp.md
      - The command line: commands.md
  - Inside the library:
      - Architecture: architecture.md
      - The GEMM kernels: gemm.md
      - Packed weight formats: formats.md
      - Credits: credits.md
