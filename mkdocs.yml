site_name: CleanRL-JAX
site_description: Single-file reinforcement-learning scripts in JAX
theme:
  name: material
  font: false
  features: [content.code.copy]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.snippets: { check_paths: true }
  - pymdownx.superfences
  - toc: { permalink: true }
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Get started: index.md
  - PPO: ppo.md
  - Runs and flags: runs.md
  - Launch many runs: launch.md
  - Compare runs: compare.md
  - Replay an agent: replay.md
  - Speed: speed.md
  - Contributing: contributing.md
