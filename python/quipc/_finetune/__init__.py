"""The `quipc finetune` command. See docs/finetune.md."""
