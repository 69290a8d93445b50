# `mkdocs serve` shows the manual while you edit it. Neither building nor viewing it needs a network.
site_name: attngen
site_description: A YAML matrix of attention variants, as one ahead-of-time CUDA library
site_dir: build/out/site
use_directory_urls: false  # so that the pages also open from disk
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]
hooks: [scripts/manual_hooks.py]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  icon: {logo: material/grid}
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src, families]
          options:
            allow_inspection: false  # the sources are read and not imported, so torch is not needed
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - First calls: start.md
      - What is supported: support.md
      - Performance: performance.md
  - Serve:
      - Attention:
          - The attention calls: attention.md
          - Masks and biases: masks.md
          - FP8, Sage and skip-softmax: fp8.md
          - Caches and RoPE: cache.md
          - A whole layer: layer.md
          - Across GPUs: distributed.md
          - Errors and debugging: errors.md
      - DeepSeek:
          - MLA: mla.md
          - The indexer: indexer.md
          - Selecting keys: selection.md
          - Pooled caches: pooling.md
          - Sparse layers: sparse-layers.md
          - The gapped FP8 product: gemm.md
      - Hybrid models:
          - Linear attention: linear.md
          - Its convolution and norm: linear-conv.md
      - Generation:
          - Sampling: sampling.md
          - Beam search: beam-search.md
          - Batch buffers: buffers.md
          - A generation loop: generation.md
      - From other libraries:
          - FlashAttention: flash-attention.md
          - PyTorch, Sage and Diffusers: pytorch.md
          - FLA and Mamba: linear-drop-ins.md
          - Transformers: transformers.md
          - vLLM: vllm.md
          - SGLang: sglang.md
          - TensorRT-LLM's attention: tensorrt-llm.md
          - TensorRT-LLM's decoding: trtllm-decoding.md
  - Train: training.md
  - Build:
      - Building: building.md
      - Specs: specs.md
      - Your own variants: variants.md
      - Deploying: deploying.md
      - Tuning: tuning.md
      - Blackwell: blackwell.md
  - Reference:
      - Python:
          - attngen: api/attngen.md
          - attngen.rope: api/rope.md
          - attngen.mla: api/mla.md
          - attngen.indexer: api/indexer.md
          - attngen.linear: api/linear.md
          - attngen.buffers: api/buffers.md
          - attngen.distributed: api/distributed.md
          - attngen.reference: api/reference.md
          - Drop-ins: api/compat.md
      - The library:
          - Operations: operations.md
          - C and C++: c-interface.md
          - The output folder: output.md
          - Changelog: changelog.md
  - Internals:
      - Architecture: architecture.md
      - Attention kernels: kernels.md
      - MLA kernels: mla-kernels.md
      - Linear attention kernels: linear-kernels.md
      - Selection and sampling kernels: selection-kernels.md
      - Glossary: glossary.md
      - Contributing: contributing.md
      - Extending: extending.md
      - Testing: testing.md
