site_name: sb3_pendulum
nav:
  - index.md
  - Simulate:
      - env.md
      - rig_file.md
      - rotary.md
      - evaluate.md
  - Learn:
      - fast_recipe.md
      - own_reward.md
      - long_chains.md
      - equilibria.md
      - ppo.md
      - classics.md
      - runs.md
      - compare.md
  - Real rigs:
      - own_rig.md
      - firmware.md
      - protocol.md
      - own_firmware.md
      - recording.md
      - identify.md
      - controller.md
  - Reference:
      - architecture.md
      - speed.md
      - api.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
