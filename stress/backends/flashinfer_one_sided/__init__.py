"""`flashinfer-one-sided`: FlashInfer's one-sided all-to-all over NVLink."""
