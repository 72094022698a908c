name: GPU report
description: Show how cera-wgpu runs on your GPU, whether well or badly.
title: "GPU report: "
body:
  - type: markdown
    attributes:
      value: |
        Run this with the GPU otherwise idle, and a laptop plugged in:

        ```sh
        cera-wgpu selftest --report report.md
        ```

        The file names your GPU, driver and software versions. It holds nothing personal.
  - type: textarea
    id: report
    attributes:
      label: Report
      description: Paste the text of report.md. If the command failed, paste what it printed.
    validations:
      required: true
  - type: textarea
    id: notes
    attributes:
      label: Anything else
      description: For example, a model's tokens/s here and in another program.
