std = "lua54"
max_line_length = 120
self = false
ignore = { "211/_.*" } -- `local _ <close>` is used by going out of scope
exclude_files = { "build" }
