"""The classifier: any timm model, giving pooled features and logits."""
