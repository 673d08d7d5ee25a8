"""The `quipc` command. All but `main` is `quipc finetune`; see docs/finetune.md."""
