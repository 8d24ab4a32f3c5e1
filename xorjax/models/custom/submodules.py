from xorjax.models.custom.frameworks import submodule_tap as submodule_tap  # FORWARD
