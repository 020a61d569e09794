"""Fine-tuning and training from scratch. `run.finetune` leads through the rest."""
