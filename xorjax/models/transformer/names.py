from xorjax.models.transformer.tensors import declared_tensors as declared_by  # noqa: F401  FORWARD
