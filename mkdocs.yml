site_name: pytest-isolate
site_dir: build/site
theme: { name: readthedocs, highlightjs: false }
use_directory_urls: false
hooks: [scripts/mkdocs_hooks.py]
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - tutorial.md
  - How-to guides:
      - services.md
      - recipes.md
      - how-to/ide.md
      - how-to/flaky-tests.md
      - touched.md
      - ci.md
      - daemon.md
      - how-to/pool.md
      - private-workers.md
      - many-machines.md
      - Hosts:
          - hosts/README.md
          - hosts/systemd.md
          - hosts/docker.md
          - hosts/github-actions.md
          - hosts/wsl2.md
          - hosts/other-platforms.md
      - migrating.md
  - Reference:
      - Contents: reference.md
      - reference/options.md
      - reference/commands.md
      - reference/marker.md
      - reference/hooks.md
      - reference/python.md
      - reference/levels.md
      - reference/limits.md
      - reference/files.md
      - reference/outputs.md
      - reference/variables.md
      - reference/network.md
      - reference/touched.md
      - reference/accepted.md
      - reference/endings.md
      - reference/junit.md
      - results.md
      - reference/run.md
      - reference/candidates.md
      - reference/environments.md
      - differences.md
      - troubleshooting.md
  - Explanation:
      - explanation/where-a-test-runs.md
      - threat-model.md
      - architecture.md
      - performance.md
