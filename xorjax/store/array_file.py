from xorjax.store.files import ArrayFile as ArrayFile  # FORWARD
